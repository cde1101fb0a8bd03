package dispatch

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// In this test messages go round among the connections of two loops, whose callbacks now and then do all that they are allowed to.

const (
	mischiefPairs = 6
	// Each end's callbacks send under a number of their own, and so does a goroutine beside each end.
	mischiefSenders = 4 * mischiefPairs
)

type playground struct {
	t    *testing.T
	ends []*end
	// left is how many more messages are passed on.
	left atomic.Int64
	jobs sync.WaitGroup
}

// host is a loop, and the count of its callbacks that hold a place among its workers.
type host struct {
	*loop.Loop
	config  loop.Config
	spawner *loop.Spawner
	busy    atomic.Int32
}

type end struct {
	ground     *playground
	host       *host
	conn       *qpactor.Conn
	peer       *end
	takesPlace bool
	sender     sender

	// Only the end's callbacks touch expected and dice, so the race detector checks that they are serial.
	expected [mischiefSenders]uint32
	dice     *rand.Rand

	sent, received atomic.Int64
	harmed         atomic.Bool
	closed         chan error
}

// sender numbers its messages to each end.
type sender struct {
	number byte
	next   map[*end]uint32
}

func (s *sender) send(on *end, size int) error {
	message := binary.LittleEndian.AppendUint32(append(make([]byte, 0, 5+size), s.number), s.next[on])
	err := on.conn.Send(message[:5+size])
	if err == nil {
		s.next[on]++
		on.sent.Add(1)
	}
	return err
}

type job func()

func (j job) Run() { j() }

func (e *end) onMessage(data []byte) {
	t := e.ground.t
	if e.takesPlace {
		defer e.host.busy.Add(-1)
		if busy := int(e.host.busy.Add(1)); busy > e.host.config.Workers {
			t.Errorf("%d callbacks ran at once on %d workers", busy, e.host.config.Workers)
		}
	}
	if got, want := binary.LittleEndian.Uint32(data[1:]), e.expected[data[0]]; got != want {
		t.Errorf("message %d of sender %d came in place of %d", got, data[0], want)
	}
	e.expected[data[0]]++
	defer e.received.Add(1)
	if e.ground.left.Add(-1) < 0 {
		return
	}
	to, size := e, 0
	if e.dice.IntN(8) == 0 {
		to, size = e.ground.ends[e.dice.IntN(len(e.ground.ends))], e.dice.IntN(3000)
	}
	_ = e.sender.send(to, size)
	e.misbehave(to)
}

// misbehave follows a send on to. Most callbacks do nothing more, so that they keep running on the goroutine that polls.
func (e *end) misbehave(to *end) {
	mayBlock := !e.host.config.Inline
	roll := e.dice.IntN(4000)
	switch {
	case roll < 40:
		e.host.SendNow()
	case roll < 80:
		to.conn.Poll()
	case roll < 100:
		// It may be waiting for a callback that needs this one's worker.
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Millisecond)
		defer cancel()
		_ = to.conn.Flush(ctx)
	case roll < 120:
		_ = to.conn.Do(func() { _ = to.sender.send(to, 0) })
	case roll < 130:
		e.conn.Pause()
		e.conn.AfterFunc(100*time.Microsecond, e.conn.Resume)
	case roll < 170:
		e.ground.jobs.Add(1)
		e.host.spawner.Go(job(func() {
			defer e.ground.jobs.Done()
			if roll < 134 {
				to.conn.Poll()
			}
		}))
	case roll < 180 && mayBlock:
		assert.NoError(e.ground.t, to.host.MayWait())
		runtime.Gosched()
	case roll < 184 && mayBlock:
		time.Sleep(6 * time.Millisecond)
	case roll == 200:
		e.harm()
		panic("on purpose")
	case roll == 201:
		e.harm()
		runtime.Goexit()
	case roll == 202:
		to.harm()
		to.conn.Abort(nil)
	case roll == 203:
		_ = to.conn.Close()
	}
}

func (e *end) harm() {
	e.harmed.Store(true)
	e.peer.harmed.Store(true)
}

func (p *playground) newEnd(h *host, config qpactor.Config, seed uint64) (*end, qpactor.Handler) {
	number := len(p.ends)
	e := &end{
		ground: p, host: h, takesPlace: !config.Inline && !h.config.Inline, closed: make(chan error, 1),
		sender: sender{byte(number), map[*end]uint32{}}, dice: rand.New(rand.NewPCG(seed, uint64(number))),
	}
	p.ends = append(p.ends, e)
	return e, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { e.onMessage(m.Data) },
		OnClose:   func(_ *qpactor.Conn, err error) { e.closed <- err },
	}
}

func (p *playground) connect(near, far *host, config qpactor.Config, seed uint64) {
	dialler, dialling := p.newEnd(near, config, seed)
	acceptor, accepting := p.newEnd(far, config, seed)
	dialler.peer, acceptor.peer = acceptor, dialler
	accepted := make(chan *qpactor.Conn, 1)
	accepting.OnOpen = func(c *qpactor.Conn) { accepted <- c }
	dialler.conn = rig.Dial(p.t, near.Loop, rig.Listen(p.t, far.Loop, config, accepting), config, dialling)
	acceptor.conn = testenv.Receive(p.t, accepted)
}

// drive starts messages from a goroutine, which a callback that it runs in Poll may end.
func (p *playground) drive(e *end, pause time.Duration) {
	s := sender{e.sender.number + 2*mischiefPairs, map[*end]uint32{}}
	for p.left.Add(-1) > 0 {
		if errors.Is(s.send(e, 0), net.ErrClosed) {
			return
		}
		e.conn.Poll()
		time.Sleep(pause)
	}
}

func playMischief(t *testing.T, seed uint64) {
	dice, p := rand.New(rand.NewPCG(seed, 0)), &playground{t: t}
	var hosts [2]*host
	for i := range hosts {
		config := []loop.Config{{Workers: 1}, {Workers: 2}, {Workers: 64}, {Inline: true}}[dice.IntN(4)]
		hosts[i] = &host{Loop: rig.NewLoop(t, config), config: config}
		hosts[i].spawner = hosts[i].NewSpawner()
	}
	overruns := !testenv.Device(t).Info().Capabilities.Has(verbs.CapWaitsForReceive)
	for range mischiefPairs {
		// With no pings, nothing makes up for a wake-up that was lost.
		config := qpactor.Config{PeerTimeout: -1, Inline: dice.IntN(2) == 0, Raw: dice.IntN(3) == 0 && !overruns, SharedRecvDepth: -dice.IntN(2)}
		if config.Raw {
			config.PeerTimeout, config.SharedRecvDepth = 0, 0
		}
		p.connect(hosts[dice.IntN(2)], hosts[dice.IntN(2)], config, seed)
	}

	p.left.Store(int64(testenv.Scale(4000, 400)))
	var drivers sync.WaitGroup
	pause := time.Duration(50+dice.IntN(2000)) * time.Microsecond
	for _, e := range p.ends[:1+dice.IntN(len(p.ends))] {
		drivers.Go(func() { p.drive(e, pause) })
	}
	if dice.IntN(4) == 0 {
		time.Sleep(4 * pause)
		for _, e := range p.ends {
			e.harm()
		}
		ctx, cancel := context.WithTimeout(t.Context(), pause)
		defer cancel()
		hosts[0].BeginShutdown(ctx)
		testenv.Receive(t, hosts[0].Done())
		p.left.Store(0)
	}
	drivers.Wait()
	p.left.Store(0)
	p.requireOrderlyEnd()
	for _, h := range hosts {
		testenv.Eventually(t, func() bool { return h.Stats().BusyWorkers == 0 && h.Stats().Backlog == 0 }, "a place was never given back")
	}
}

func (p *playground) requireOrderlyEnd() {
	for _, e := range p.ends {
		testenv.Eventually(p.t, func() bool {
			// Only a managed close promises that all has arrived.
			return e.harmed.Load() || len(e.peer.closed) > 0 && e.conn.FrameSize() == 0 || e.peer.received.Load() == e.sent.Load()
		}, "messages never arrived")
	}
	for _, e := range p.ends {
		require.NoError(p.t, e.conn.Close())
	}
	for _, e := range p.ends {
		err := testenv.Receive(p.t, e.closed)
		if !e.harmed.Load() && e.conn.FrameSize() > 0 {
			assert.NoError(p.t, err)
		}
	}
	p.jobs.Wait()
}

func TestCallbacksThatDoAllTheyMayLoseNothingAndStopNoLoop(t *testing.T) {
	seeds := testenv.Scale(8, 1)
	if asked, err := strconv.Atoi(os.Getenv("RDMALOOP_TEST_SEEDS")); err == nil {
		seeds = asked
	}
	for seed := range uint64(seeds) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { playMischief(t, seed) })
	}
}
