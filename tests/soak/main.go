// Command soak churns connections and checks every message, for a long time. It
// fails if a message is lost, repeated, reordered or changed, if a connection
// fails that was not meant to, or if memory grows.
//
// With no arguments it runs both ends on the embedded provider, and injects
// faults. With -listen or -dial it is one end, on the machine's own provider,
// and injects none. tests/soak/roce runs two such ends over a lossy link.
//
// On the embedded provider the busy connections move to shared memory. Set RDMALOOP_SOFT_SHM to 0
// or to always for none of them or for all.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	// hangTimeout is how long a lack of progress lasts before it counts as a hang. It is longer
	// than any of the library's own timeouts.
	hangTimeout = 2 * time.Minute
	reportEvery = 30 * time.Second
	// failOneIn says how rarely a call of a handshake gets an injected error.
	failOneIn = 500
)

type options struct {
	listen, dial      string
	cycles, messages  uint64
	duration          time.Duration
	churners, streams int
	seed              uint64
}

func main() {
	var o options
	flag.StringVar(&o.listen, "listen", "", "be only the server, at this `address`, until a client has finished")
	flag.StringVar(&o.dial, "dial", "", "be only the client, of this `address`")
	flag.Uint64Var(&o.cycles, "cycles", 100_000, "run until this many connections have opened and closed")
	flag.Uint64Var(&o.messages, "messages", 50_000_000, "and this many messages have been checked")
	flag.DurationVar(&o.duration, "for", 0, "run for this long instead")
	flag.IntVar(&o.churners, "churners", 32, "short connections at once")
	flag.IntVar(&o.streams, "streams", 16, "connections that stay open throughout")
	flag.Uint64Var(&o.seed, "seed", 1, "seed of the traffic and the faults")
	flag.Parse()
	bothRoles := o.listen != "" && o.dial != ""
	if flag.NArg() > 0 || bothRoles || o.churners < 1 || o.streams < 0 {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(o, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "soak: FAILED:", err)
		os.Exit(1)
	}
	fmt.Println("soak: ok")
}

// soak is one run.
type soak struct {
	options
	out io.Writer
	// started is when the run began, and trafficStarted is when the clients did.
	started, trafficStarted time.Time
	// ctx ends with the first failure.
	ctx  context.Context
	fail context.CancelCauseFunc

	loops []*loop.Loop
	// faults is the provider that injects faults. It is nil if this process is only one end.
	faults *faulty.Provider
	// stopping is set when no more traffic should start.
	stopping atomic.Bool

	// These count the messages that were checked, those of them with several frames, and the bytes.
	checked, multiFrame, bytes atomic.Uint64
	// ended counts the connections by how they were planned to end.
	ended [endings]atomic.Uint64
	// shared counts those of them that ended on shared memory.
	shared                atomic.Uint64
	injected, failedDials atomic.Uint64
}

func run(o options, out io.Writer) error {
	s := &soak{options: o, out: out, started: time.Now(), trafficStarted: time.Now()}
	s.ctx, s.fail = context.WithCancelCause(context.Background())
	defer s.fail(nil)
	var config loop.Config
	if o.listen == "" && o.dial == "" {
		soft, err := verbs.Open(verbs.Soft)
		if err != nil {
			return err
		}
		s.faults = faulty.Wrap(soft, faulty.Config{Seed: o.seed, MaxDelay: 500 * time.Microsecond, Garbage: true})
		s.faults.SetHook(s.failHandshakes())
		var unregister func()
		config.Provider, unregister = s.faults.Register()
		defer unregister()
		s.listen = "127.0.0.1:0"
	}

	samples, err := s.runEnds(config)
	// Only the first failure is kept, because it is the cause of any others.
	s.failIf(err)
	s.failIf(s.shutDown())
	s.report()
	return errors.Join(context.Cause(s.ctx), checkFlat(samples, out))
}

func (s *soak) failIf(err error) {
	if err != nil {
		s.fail(err)
	}
}

// failHandshakes returns a hook that fails some of the calls that only a new connection makes.
func (s *soak) failHandshakes() faulty.Hook {
	var mu sync.Mutex
	rng := rand.New(rand.NewPCG(s.seed, 0))
	return func(call faulty.Call) error {
		switch call {
		case faulty.AddrResult, faulty.RouteResult, faulty.NewQP, faulty.Connect, faulty.Accept:
			mu.Lock()
			defer mu.Unlock()
			if rng.IntN(failOneIn) == 0 {
				s.injected.Add(1)
				return syscall.EIO
			}
		default:
		}
		return nil
	}
}

func (s *soak) newLoop(config loop.Config) (*loop.Loop, error) {
	l, err := loop.New(config)
	if err == nil {
		s.loops = append(s.loops, l)
	}
	return l, err
}

// runEnds runs the server, the clients or both, until the run is over. It returns the samples of
// memory that were taken under load.
func (s *soak) runEnds(config loop.Config) ([]sample, error) {
	if s.listen != "" {
		l, err := s.newLoop(config)
		if err != nil {
			return nil, err
		}
		ln, err := qpactor.Listen(l, s.listen, qpactor.Config{RecvSize: frameSize}, s.serverHandler())
		if err != nil {
			return nil, err
		}
		fmt.Fprintf(s.out, "listening at %s on %s\n", ln.Addr(), l.Provider().Name())
		if s.faults == nil {
			return s.watch(func() bool { return false }), nil
		}
		s.dial = ln.Addr().String()
	}

	l, err := s.newLoop(config)
	if err != nil {
		return nil, err
	}
	if err := s.awaitServer(l); err != nil {
		return nil, err
	}
	s.trafficStarted = time.Now()
	var clients sync.WaitGroup
	for i := range s.churners + s.streams {
		rng := rand.New(rand.NewPCG(s.seed, uint64(i+1)))
		isStream := i < s.streams
		clients.Go(func() { s.runClient(l, rng, isStream) })
	}
	samples := s.watch(s.reachedGoal)
	s.stopping.Store(true)
	clients.Wait()
	return samples, s.converse(l, plan{ending: goodbye, count: 1})
}

func (s *soak) lifeCycles() (n uint64) {
	for i := range s.ended {
		n += s.ended[i].Load()
	}
	return n
}

func (s *soak) reachedGoal() bool {
	if s.duration > 0 {
		return time.Since(s.trafficStarted) >= s.duration
	}
	return s.lifeCycles() >= s.cycles && s.checked.Load() >= s.messages
}

// watch samples memory and reports progress until the run is over.
func (s *soak) watch(done func() bool) (samples []sample) {
	var lastChecked uint64
	lastProgress := time.Now()
	lastReport := time.Now()
	for !done() && !s.stopping.Load() {
		// Samples are frequent at first, so that a short run gets enough of them.
		interval := min(max(time.Since(s.trafficStarted)/50, 100*time.Millisecond), time.Second)
		select {
		case <-s.ctx.Done():
			return samples
		case <-time.After(interval):
		}
		if checked := s.checked.Load(); checked != lastChecked {
			lastChecked = checked
			lastProgress = time.Now()
			samples = append(samples, s.sample())
		} else if time.Since(lastProgress) > hangTimeout {
			s.fail(fmt.Errorf("no message for %v", hangTimeout))
		}
		if time.Since(lastReport) >= reportEvery && len(samples) > 0 {
			lastReport = time.Now()
			fmt.Fprintf(s.out, "%v: %d life cycles, %d messages; %v\n",
				s.elapsed(), s.lifeCycles(), lastChecked, samples[len(samples)-1])
		}
	}
	return samples
}

func (s *soak) elapsed() time.Duration { return time.Since(s.trafficStarted).Round(time.Second) }

// shutDown ends the loops, and fails if anything is left open.
func (s *soak) shutDown() (err error) {
	ctx, cancel := context.WithTimeout(s.ctx, hangTimeout)
	defer cancel()
	for _, l := range s.loops {
		err = errors.Join(err, l.Shutdown(ctx))
		left := l.Stats()
		if left.Conns != 0 || left.BuffersInUse != 0 || left.RegisteredBytes != 0 || left.ReassemblyBytes != 0 {
			err = errors.Join(err, fmt.Errorf("a loop that has ended holds %+v", left))
		}
	}
	if s.faults != nil && len(s.faults.Open()) > 0 {
		err = errors.Join(err, fmt.Errorf("still open: %v", s.faults.Open()))
	}
	return err
}

func (s *soak) report() {
	fmt.Fprintf(s.out, "%v: %d life cycles; %d messages checked here, %d of several frames, %d MiB in all\n",
		s.elapsed(), s.lifeCycles(), s.checked.Load(), s.multiFrame.Load(), s.bytes.Load()>>20)
	for e, name := range endingNames {
		fmt.Fprintf(s.out, "  %9d %s\n", s.ended[e].Load(), name)
	}
	fmt.Fprintf(s.out, "  %9d of these ended on shared memory\n", s.shared.Load())
	fmt.Fprintf(s.out, "  %9d dials failed besides, from %d injected errors\n", s.failedDials.Load(), s.injected.Load())
}
