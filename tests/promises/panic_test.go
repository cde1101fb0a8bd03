package promises

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"go.uber.org/zap/zaptest/observer"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// crashSite is a way to make a callback call crash.
type crashSite struct {
	name  string
	needs verbs.Capabilities
	// taken is set if an OnClose gets the panic as its cause.
	taken   bool
	provoke func(l *loop.Loop, crash func())
}

// serveOnce has a client connect to a handler, which may crash before the dial has returned.
func serveOnce(l *loop.Loop, handler qpactor.Handler) {
	ln, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, handler)
	must(err)
	if c, err := qpactor.Dial(context.Background(), l, ln.Addr().String(), qpactor.Config{}, qpactor.Handler{}); err == nil {
		_, _ = c.Send(nil), c.Close()
	}
}

func openOnce(l *loop.Loop, handler qpactor.EndpointHandler) {
	_, err := qpactor.OpenEndpoint(l, qpactor.EndpointConfig{LocalAddr: testenv.Host()}, handler)
	must(err)
}

func openMemberOnce(l *loop.Loop, handler mcast.Handler) {
	_, err := mcast.Open(l, mcast.Config{LocalAddr: testenv.Host()}, handler)
	must(err)
}

var crashSites = []crashSite{
	{name: "OnMessage without OnClose", provoke: func(l *loop.Loop, crash func()) {
		serveOnce(l, qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) { crash() }})
	}},
	{name: "OnMessage with OnClose", taken: true, provoke: func(l *loop.Loop, crash func()) {
		serveOnce(l, qpactor.Handler{OnMessage: func(*qpactor.Conn, qpactor.Message) { crash() }, OnClose: func(*qpactor.Conn, error) {}})
	}},
	{name: "OnClose itself", provoke: func(l *loop.Loop, crash func()) {
		serveOnce(l, qpactor.Handler{OnClose: func(*qpactor.Conn, error) { crash() }})
	}},
	{name: "OnRequest before it has accepted", provoke: func(l *loop.Loop, crash func()) {
		serveOnce(l, qpactor.Handler{OnRequest: func(*qpactor.Request) { crash() }, OnClose: func(*qpactor.Conn, error) {}})
	}},
	{name: "OnOpen after another cause", provoke: func(l *loop.Loop, crash func()) {
		serveOnce(l, qpactor.Handler{OnOpen: func(c *qpactor.Conn) { c.Abort(nil); crash() }, OnClose: func(*qpactor.Conn, error) {}})
	}},
	{name: "a func of the loop", provoke: func(l *loop.Loop, crash func()) { must(l.Do(crash)) }},
	{name: "a timer of the loop", provoke: func(l *loop.Loop, crash func()) { l.AfterFunc(0, crash) }},
	{name: "an endpoint without OnClose", needs: verbs.CapUD, provoke: func(l *loop.Loop, crash func()) {
		openOnce(l, qpactor.EndpointHandler{OnOpen: func(*qpactor.Endpoint) { crash() }})
	}},
	{name: "an endpoint with OnClose", needs: verbs.CapUD, taken: true, provoke: func(l *loop.Loop, crash func()) {
		openOnce(l, qpactor.EndpointHandler{OnOpen: func(*qpactor.Endpoint) { crash() }, OnClose: func(*qpactor.Endpoint, error) {}})
	}},
	{name: "the OnClose of an endpoint", needs: verbs.CapUD, provoke: func(l *loop.Loop, crash func()) {
		openOnce(l, qpactor.EndpointHandler{OnOpen: func(e *qpactor.Endpoint) { _ = e.Close() }, OnClose: func(*qpactor.Endpoint, error) { crash() }})
	}},
	{name: "a member without OnClose", needs: verbs.CapMulticast, provoke: func(l *loop.Loop, crash func()) {
		openMemberOnce(l, mcast.Handler{OnOpen: func(*mcast.Endpoint) { crash() }})
	}},
	{name: "a member with OnClose", needs: verbs.CapMulticast, taken: true, provoke: func(l *loop.Loop, crash func()) {
		openMemberOnce(l, mcast.Handler{OnOpen: func(*mcast.Endpoint) { crash() }, OnClose: func(*mcast.Endpoint, error) {}})
	}},
}

const siteEnd = "-- end of site --\n"

// panickerMain crashes at each site that its arguments name, each on a loop of its own. It writes only to standard error.
func panickerMain() {
	must(os.Stdout.Close())
	options := os.Args[1:]
	for _, site := range crashSites {
		if !slices.Contains(options, site.name) {
			continue
		}
		config, crashed := loop.Config{Inline: slices.Contains(options, "inline")}, make(chan struct{})
		core, logs := observer.New(zap.ErrorLevel)
		if slices.Contains(options, "logger") {
			config.Logger = zap.New(core)
		}
		l, err := loop.New(config)
		must(err)
		site.provoke(l, func() {
			close(crashed)
			if slices.Contains(options, "Goexit") {
				runtime.Goexit()
			}
			panic("boom")
		})
		// A panic during a teardown is also printed, since its OnClose may yet get an earlier cause.
		for <-crashed; l.Stats().Panics == 0; {
			runtime.Gosched()
		}
		must(l.Close())
		if config.Logger != nil && logs.Len() == 0 {
			must(errors.New("nothing was logged"))
		}
		fmt.Fprint(os.Stderr, siteEnd)
	}
}

// possibleCrashSites returns the sites for which the device has what they need.
func possibleCrashSites(t *testing.T) []crashSite {
	has := testenv.Device(t).Info().Capabilities
	return slices.DeleteFunc(slices.Clone(crashSites), func(s crashSite) bool { return !has.Has(s.needs) })
}

func TestAPanicThatNobodyTakesGoesToStandardError(t *testing.T) {
	sites := possibleCrashSites(t)
	for _, options := range testenv.Forms([][]string{{"pool"}, {"inline"}, {"pool", "Goexit"}, {"inline", "Goexit"}, {"pool", "logger"}}...) {
		t.Run(strings.Join(options, " "), func(t *testing.T) {
			args := slices.Clone(options)
			for _, site := range sites {
				args = append(args, site.name)
			}
			child := testenv.Start(t, "panicker", args...)
			require.Zero(t, child.Wait())
			outputs := strings.Split(child.Output(), siteEnd)
			require.Len(t, outputs, len(sites)+1)
			for i, site := range sites {
				if site.taken || slices.Contains(options, "logger") {
					assert.Empty(t, outputs[i], site.name)
					continue
				}
				assert.Contains(t, outputs[i], "panic_test.go", "the stack of %s", site.name)
				if !slices.Contains(options, "Goexit") {
					assert.Contains(t, outputs[i], "boom", "the value of %s", site.name)
				}
			}
		})
	}
}

// A program exits when its loop is done, so a report that came later would be lost.
func TestAShutdownWaitsUntilAPanicHasBeenReported(t *testing.T) {
	for _, inline := range testenv.Forms(true, false) {
		for _, site := range possibleCrashSites(t) {
			t.Run(fmt.Sprintf("%s, inline %v", site.name, inline), func(t *testing.T) {
				reporting := make(chan struct{})
				mayFinish := make(chan struct{})
				holdReport := zap.Hooks(func(entry zapcore.Entry) error {
					if entry.Message == "a callback panicked" {
						close(reporting)
						<-mayFinish
					}
					return nil
				})
				core, _ := observer.New(zap.ErrorLevel)
				l, err := loop.New(loop.Config{Inline: inline, Logger: zap.New(core, holdReport)})
				require.NoError(t, err)
				provoked := make(chan struct{})
				go func() {
					defer close(provoked)
					site.provoke(l, func() { panic("boom") })
				}()

				testenv.Receive(t, reporting)
				l.BeginShutdown(context.Background())
				select {
				case <-l.Done():
					assert.Fail(t, "the loop was done before the report")
				case <-time.After(50 * time.Millisecond):
				}
				close(mayFinish)
				testenv.Receive(t, l.Done())
				testenv.Receive(t, provoked)
			})
		}
	}
}
