package model

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// promise is what a violation breaks.
type promise string

const (
	serial    promise = "Serial"
	bracketed promise = "Bracketed"
	isolated  promise = "Isolated"
	bounded   promise = "Bounded"
	answered  promise = "Answered"
	live      promise = "Live"
	// intact is that messages arrive once, whole and in order.
	intact promise = "Intact"
	// returned is that every buffer and provider object comes back.
	returned promise = "Returned"
)

// tester is a *testing.T or a *rapid.T.
type tester interface {
	require.TestingT
	Fatalf(format string, args ...any)
}

// world is two hosts and the connections between them. One goroutine drives it.
// It gathers violations rather than fail, so that a test can expect them.
type world struct {
	t              tester
	client, server *host
	pairs          []*pair
	members        []*member
	// troubled is set from a fault that can hit any connection, until heal.
	troubled bool
	// relays lead to the connections whose link has fallen silent.
	relays []*testenv.Relay
	// regions counts those of the caller's memory that are not yet done, and over ends the wait for them.
	regions  atomic.Int32
	over     chan struct{}
	sabotage sabotage
	cleanups []func()

	mu         sync.Mutex
	violations map[promise][]string
}

// host has its own devices, so that it can lose them alone.
type host struct {
	*faulty.Provider
	faults faulty.Config
	config loop.Config
	size   int
	group  *loop.Group
	// loop is the group's first.
	loop *loop.Loop
	// channels are those that ids were migrated to.
	channels   map[*loop.Loop][]*cmevents.Channel
	past       []*loop.Loop
	member     *member
	unregister func()
}

func newWorld(t tester, config loop.Config, client, server faulty.Config) *world {
	return newWorldOfGroups(t, 1, config, client, server)
}

// newWorldOfGroups gives each host a group of size loops.
func newWorldOfGroups(t tester, size int, config loop.Config, client, server faulty.Config) *world {
	w := &world{t: t, over: make(chan struct{}), violations: map[promise][]string{}}
	w.client, w.server = w.newHost(size, config, client), w.newHost(size, config, server)
	return w
}

func (w *world) newHost(size int, config loop.Config, faults faulty.Config) *host {
	below, err := verbs.Open(testenv.ProviderName())
	require.NoError(w.t, err)
	h := &host{Provider: faulty.Wrap(below, faults), faults: faults, config: config, size: size, channels: map[*loop.Loop][]*cmevents.Channel{}}
	h.config.ReassemblyLimit = reassemblyLimit
	h.config.Provider, h.unregister = h.Register()
	// Every entry is encoded, which reads the actor that it names. Without a logger, planned panics would fill the output.
	h.config.Logger = zap.New(zapcore.NewCore(zapcore.NewJSONEncoder(zap.NewProductionEncoderConfig()), zapcore.AddSync(io.Discard), zap.DebugLevel))
	require.NoError(w.t, h.start())
	return h
}

func (h *host) start() (err error) {
	h.group, err = loop.NewGroup(h.size, h.config)
	if err == nil {
		h.loop = h.group.Loops()[0]
	}
	return err
}

func (w *world) hosts() []*host { return []*host{w.client, w.server} }

// can reports whether both hosts' devices have the capabilities.
func (w *world) can(want provider.Capabilities) bool {
	return verbs.Capabilities(want)&^deviceInfo().Capabilities == 0 && (w.client.faults.Without|w.server.faults.Without)&want == 0
}

var deviceInfo = sync.OnceValue(func() verbs.DeviceInfo {
	p, err := verbs.Open(testenv.ProviderName())
	if err != nil {
		panic(err)
	}
	devices, err := p.Devices()
	if err != nil {
		panic(err)
	}
	return devices[0].Info()
})

// check records a violation unless ok. Any goroutine may call it.
func (w *world) check(p promise, ok bool, format string, args ...any) bool {
	if !ok {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.violations[p] = append(w.violations[p], fmt.Sprintf(format, args...))
	}
	return ok
}

func (w *world) broken() []promise {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Sorted(maps.Keys(w.violations))
}

func (w *world) requireKept() {
	var report strings.Builder
	for _, p := range w.broken() {
		w.mu.Lock()
		found := w.violations[p]
		w.mu.Unlock()
		fmt.Fprintf(&report, "%s, %d times:\n  %s\n", p, len(found), strings.Join(found[:min(len(found), 5)], "\n  "))
	}
	if report.Len() > 0 {
		// Of a failure that it cannot repeat, rapid keeps only this message.
		w.t.Fatalf("promises were broken:\n%s", &report)
	}
}

// patience is how long a promise has to come true. One that is broken on purpose never will.
func (w *world) patience(p promise) time.Duration {
	if p == w.sabotage.breaks {
		return 50 * time.Millisecond
	}
	return testenv.Timeout()
}

// await records a violation unless condition comes true.
func (w *world) await(p promise, condition func() bool, format string, args ...any) bool {
	deadline := time.Now().Add(w.patience(p))
	for pause := 20 * time.Microsecond; !condition(); pause = min(2*pause, 2*time.Millisecond) {
		// After one violation, more waiting would only slow the report, and a wait that is cut short proves nothing.
		if w.sabotage.breaks == "" && len(w.broken()) > 0 {
			return false
		}
		if time.Now().After(deadline) {
			return w.check(p, false, format, args...)
		}
		time.Sleep(pause)
	}
	return true
}

// trouble announces a fault that may end any connection, now or later.
func (w *world) trouble() {
	w.troubled = true
	for _, p := range w.pairs {
		p.harmed.Store(true)
	}
	for _, m := range w.members {
		m.harmed.Store(true)
	}
}

// heal ends all faults and connections, and checks that both hosts serve again.
func (w *world) heal() {
	w.stopFaults()
	w.closeAll()
	// The first tries can meet a failure that the loop has yet to hear of.
	w.await(live, func() bool {
		// Connections go to the loops in turn, so this reaches each.
		for range w.server.size {
			if p := w.dial(defaultConfig(), false); p.err != nil || !p.client.roundTrip(live) {
				return false
			}
		}
		return true
	}, "the hosts never served again")
	w.troubled = false
}

func (w *world) stopFaults() {
	for _, h := range w.hosts() {
		h.SetHook(nil)
		h.RestoreDevices()
	}
}

func (w *world) ends() (all []*end) {
	for _, p := range w.pairs {
		all = append(all, p.client, p.server)
	}
	return all
}

// closeAll closes every endpoint and, from the dialling end, every connection, and waits for their ends.
func (w *world) closeAll() {
	w.cutSilentLinks()
	for _, e := range w.ends() {
		e.resume()
	}
	for _, p := range w.pairs {
		p.client.close()
	}
	for _, m := range w.members {
		m.close()
	}
	w.awaitEnds()
	for _, m := range w.members {
		w.await(bracketed, func() bool { return m.closes.Load() > 0 }, "%v never got OnClose", m.endpoint)
	}
}

func (w *world) awaitEnds() {
	for _, e := range w.ends() {
		w.await(bracketed, func() bool { return e.conn.Load() == nil || e.closes.Load() > 0 }, "%v never got OnClose", e)
	}
}

// restart shuts a host's loop down, with or without time to drain, and starts another.
func (w *world) restart(h *host, graceful bool) {
	w.cutSilentLinks()
	for _, e := range w.ends() {
		e.resume()
		e.pair.closing.Store(true)
		if !graceful {
			e.pair.harmed.Store(true)
			e.aborted.CompareAndSwap(false, e.host == h)
		}
	}
	for _, m := range w.members {
		if m.host == h {
			m.closing.Store(true)
			m.harmed.CompareAndSwap(false, !graceful)
		}
	}
	w.shutDown(h, graceful)
	// With a hook set this can fail, but only once.
	err := h.start()
	if err != nil && w.troubled {
		err = h.start()
	}
	require.NoError(w.t, err)
}

func (w *world) shutDown(h *host, graceful bool) {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Timeout())
	defer cancel()
	if !graceful {
		cancel()
	}
	err := h.group.Shutdown(ctx)
	w.check(live, ctx.Err() == nil && (err == nil || w.troubled) || !graceful, "graceful shutdown: %v", err)
	for _, l := range h.group.Loops() {
		select {
		case <-l.Done():
		case <-time.After(w.patience(live)):
			w.check(live, false, "the loop never ended: %v", err)
		}
		h.past = append(h.past, l)
	}
}

// finish ends the world, and makes the checks that need everything to be over.
func (w *world) finish() {
	w.closeAll()
	for _, h := range w.hosts() {
		w.shutDown(h, len(w.broken()) == 0)
	}
	for _, p := range w.pairs {
		p.client.audit()
		p.server.audit()
	}
	for _, m := range w.members {
		m.audit()
	}
	for _, cleanup := range w.cleanups {
		cleanup()
	}
	w.await(returned, func() bool { return w.regions.Load() == 0 }, "regions that were closed are never done")
	close(w.over)
	for _, h := range w.hosts() {
		h.unregister()
		w.check(returned, len(h.Open()) == 0, "still open: %v", h.Open())
		for _, l := range h.past {
			s := l.Stats()
			w.check(returned, s.Conns == 0 && s.Endpoints == 0 && s.BuffersInUse == 0 && s.RegisteredBytes == 0 && s.ReassemblyBytes == 0,
				"a loop that has ended holds %+v", s)
		}
	}
}

// conclude is finish for a world in which every promise must have been kept.
func (w *world) conclude() {
	w.finish()
	w.requireKept()
}
