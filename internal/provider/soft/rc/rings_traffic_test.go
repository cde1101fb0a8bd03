//go:build linux

package rc_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// An end's memory starts with a pool of random bytes, from which all payloads come. The rest is
// split among its connections, each of which has a counter and three sets of slots.
const (
	poolSize = 1 << 20
	// window is how many requests, or receives, a connection has out at once.
	window = 4
	// requestsPerRound is how many requests each end of each connection makes in a round.
	requestsPerRound = 24
)

// The sets of slots are for receives, for the peer's WRITEs, and for the answers to this side.
const (
	receiveSlots = iota
	writeSlots
	answerSlots
	slotSets
)

// style is how a side waits for its completions.
type style string

const (
	sleeper style = "sleeper"
	poller  style = "poller"
	// splitSleeper has its send CQ and its receive CQ on different channels.
	splitSleeper style = "split sleeper"
	// passive makes no call at all, and so gets no SEND.
	passive style = "passive"
)

// request is one step of a plan. Its payload is size bytes at offset from in a pool.
type request struct {
	op         provider.Opcode
	from, size int
}

// link is one end of a connection that follows a plan.
type link struct {
	softtest.End
	peer *link
	// counterAt is where the link's part of the memory starts.
	counterAt, slotSize int
	// receiveWindow is 1 for a link whose receives come late.
	receiveWindow int

	// plan has this round's requests, and incoming those of the peer's that take a receive.
	plan, incoming           []request
	posted, completed        int
	receivesPosted, received int
	// added is the sum of the completed atomics.
	added uint64
	// hasLeft is set each time that the link is seen to have gone from rings to TCP.
	wasOnRings, hasLeft bool
}

func (l *link) slot(set, index int) int {
	return l.counterAt + 64 + (set*window+index%window)*l.slotSize
}

func (l *link) done() bool { return l.completed == len(l.plan) && l.received == len(l.incoming) }

// planRound chooses the link's requests from ops. The sizes cover each order of magnitude.
func (l *link) planRound(random *rand.Rand, ops []provider.Opcode) {
	l.plan, l.peer.incoming = nil, nil
	l.posted, l.completed = 0, 0
	l.peer.receivesPosted, l.peer.received = 0, 0
	for len(l.plan) < requestsPerRound {
		size := random.IntN(min(1<<random.IntN(23), l.slotSize) + 1)
		r := request{op: ops[random.IntN(len(ops))], from: random.IntN(poolSize - size), size: size}
		l.plan = append(l.plan, r)
		if r.op == provider.OpSend || r.op == provider.OpSendImmediate {
			l.peer.incoming = append(l.peer.incoming, r)
		}
	}
}

// post fills the link's windows.
func (l *link) post() {
	for l.receivesPosted < min(len(l.incoming), l.received+l.receiveWindow) {
		l.Receive(l.slot(receiveSlots, l.receivesPosted), l.slotSize)
		l.receivesPosted++
	}
	for l.posted < min(len(l.plan), l.completed+window) {
		l.postRequest(l.posted)
		l.posted++
	}
}

func (l *link) postRequest(index int) {
	r := l.plan[index]
	wr := provider.SendWR{ID: uint64(index), Opcode: r.op, RemoteKey: l.peer.MR.RKey(), Immediate: uint32(r.from)}
	answerAt := l.slot(answerSlots, index)
	switch r.op {
	case provider.OpFetchAdd:
		wr.RemoteAddr = l.peer.Addr(l.peer.counterAt)
		wr.CompareAdd = uint64(r.from)
		l.Post(wr, l.SGE(answerAt, 8))
	case provider.OpRead:
		wr.RemoteAddr = l.peer.Addr(r.from)
		l.Post(wr, l.SGE(answerAt, r.size))
	case provider.OpWrite:
		// A READ of the same bytes follows, and only that is signalled.
		wr.RemoteAddr = l.peer.Addr(l.peer.slot(writeSlots, index))
		if err := l.TryPost(wr, l.SGE(r.from, r.size)); err != nil {
			l.T.Error(err)
		}
		wr.Opcode = provider.OpRead
		l.Post(wr, l.SGE(answerAt, r.size))
	default:
		l.Post(wr, l.SGE(r.from, r.size/2), l.SGE(r.from+r.size/2, r.size-r.size/2))
	}
}

// check fails unless c is just what the plan has next.
func (l *link) check(c provider.Completion) error {
	switch {
	case c.Status != provider.StatusSuccess:
		event, _, _ := l.Events.Next()
		return fmt.Errorf("status %v, cause %w", c.Status, event.Cause)
	case c.Opcode == provider.CompletedRecv:
		return l.checkReceive(c)
	default:
		return l.checkRequest(c)
	}
}

func (l *link) checkReceive(c provider.Completion) error {
	r := l.incoming[l.received]
	got := l.Mem[l.slot(receiveSlots, l.received):][:c.Length]
	l.received++
	wrongImmediate := r.op == provider.OpSendImmediate && c.Immediate != uint32(r.from)
	if wrongImmediate || !bytes.Equal(got, l.peer.Mem[r.from:][:r.size]) {
		return fmt.Errorf("message %d, %+v, arrived wrong: %+v", l.received, r, c)
	}
	return nil
}

func (l *link) checkRequest(c provider.Completion) error {
	r := l.plan[l.completed]
	var want []byte
	switch r.op {
	case provider.OpFetchAdd:
		want = binary.NativeEndian.AppendUint64(nil, l.added)
		l.added += uint64(r.from)
	case provider.OpRead:
		want = l.peer.Mem[r.from:][:r.size]
	case provider.OpWrite:
		want = l.Mem[r.from:][:r.size]
	default:
	}
	if c.ID != uint64(l.completed) || !bytes.HasPrefix(l.Mem[l.slot(answerSlots, l.completed):], want) {
		return fmt.Errorf("request %d, %+v, ended wrong: %+v", l.completed, r, c)
	}
	l.completed++
	return nil
}

func (l *link) noteCarrier() {
	isOnRings := l.Carrier() == provider.CarrierSharedMemory
	if l.wasOnRings && !isOnRings {
		l.hasLeft = true
	}
	l.wasOnRings = isOnRings
}

// side is the links that one goroutine serves.
type side struct {
	*softtest.End
	style    style
	config   provider.QPConfig
	channels []provider.CompChannel
	cqs      []provider.CQ
	links    []*link
	byNumber map[uint32]*link
}

func newSide(t *testing.T, d *soft.Device, s style, random *rand.Rand) *side {
	e := softtest.NewEnd(t, d)
	_, _ = rand.NewChaCha8([32]byte{byte(random.Uint32())}).Read(e.Mem[:poolSize])
	made := &side{End: e, style: s, config: e.Config(provider.RC), byNumber: map[uint32]*link{}}
	made.channels = []provider.CompChannel{e.Channel}
	made.cqs = []provider.CQ{e.CQ}
	if s == splitSleeper {
		channel := softtest.Own(d.NewCompChannel())(t)
		made.config.SendCQ = softtest.Own(d.NewCQ(1<<10, channel))(t)
		made.channels = append(made.channels, channel)
		made.cqs = append(made.cqs, made.config.SendCQ)
	}
	return made
}

// addLink adds one of count links, on a half of a socket pair.
func (s *side) addLink(count, fd int, r role, terms rc.Terms) *link {
	share := (len(s.Mem) - poolSize) / count &^ 63
	l := &link{End: *s.End, counterAt: poolSize + share*len(s.links)}
	l.slotSize = min((share-64)/(slotSets*window)&^7, 2*shm.RingSize+8)
	startStream(&l.End, s.config, fd, r, terms)
	s.links = append(s.links, l)
	s.byNumber[l.QP.Number()] = l
	return l
}

// poll handles what the CQs have, and returns how many completions that was.
func (s *side) poll() (total int, err error) {
	var completions [8]provider.Completion
	for _, cq := range s.cqs {
		n, err := cq.Poll(completions[:])
		for _, c := range completions[:n] {
			err = errors.Join(err, s.byNumber[c.QPNumber].check(c))
		}
		if err != nil {
			return 0, err
		}
		total += n
	}
	return total, nil
}

// wait returns when there may be a completion, or when stop is raised.
func (s *side) wait(stop sys.EventFD) error {
	if s.style == poller {
		runtime.Gosched()
		sys.YieldCPU()
		return nil
	}
	for _, cq := range s.cqs {
		if err := cq.Arm(); err != nil {
			return err
		}
	}
	if n, err := s.poll(); n > 0 || err != nil {
		return err
	}
	watched := []unix.PollFd{{Fd: int32(stop), Events: unix.POLLIN}}
	for _, channel := range s.channels {
		watched = append(watched, unix.PollFd{Fd: int32(channel.FD()), Events: unix.POLLIN})
	}
	_, _ = unix.Poll(watched, -1)
	for i, channel := range s.channels {
		for more := watched[1+i].Revents != 0; more; {
			_, more, _ = channel.Next()
		}
	}
	return nil
}

// round is what the sides share while they follow their plans.
type round struct {
	// unfinished counts the sides that have more to do. Until it is 0, each must serve its peer.
	unfinished atomic.Int32
	over       atomic.Bool
	stop       sys.EventFD
}

func (r *round) end() {
	r.over.Store(true)
	r.stop.Raise()
}

func (s *side) run(r *round) error {
	finish := sync.OnceFunc(func() {
		if r.unfinished.Add(-1) == 0 {
			r.end()
		}
	})
	for !r.over.Load() {
		allDone := true
		for _, l := range s.links {
			l.post()
			l.noteCarrier()
			allDone = allDone && l.done()
		}
		if allDone {
			finish()
		}
		n, err := s.poll()
		if n == 0 && err == nil {
			err = s.wait(r.stop)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// playRound has the sides that are not passive follow their plans, each on a goroutine.
func playRound(t *testing.T, stop sys.EventFD, sides ...*side) {
	r := &round{stop: stop}
	stop.Clear()
	r.unfinished.Store(int32(len(sides)))
	results := make([]error, len(sides))
	var running sync.WaitGroup
	for i, s := range sides {
		running.Go(func() {
			defer r.end()
			results[i] = s.run(r)
		})
	}
	timeout := time.AfterFunc(softtest.Timeout, r.end)
	defer timeout.Stop()
	// A side that raised stop after the test had closed it would write to another test's socket.
	running.Wait()
	require.NoError(t, errors.Join(results...))
	require.Zero(t, r.unfinished.Load(), "sides that hang")
}

// pumpBlocker is an engine's source that keeps whoever serves it.
type pumpBlocker struct{ entered, released chan struct{} }

func (b pumpBlocker) Ready(sys.Readiness, *engine.Engine) {
	select {
	case b.entered <- struct{}{}:
		<-b.released
	case <-b.released:
	}
}

// blockPump stops d's pump until the test ends. It would otherwise make up for a lost wake-up.
func blockPump(t *testing.T, d *soft.Device) {
	e := softtest.NewEnd(t, d)
	idle := softtest.Own(e.PD.NewQP(e.Config(provider.RC)))(t).(*rc.QP).RecvEngine()
	signal := softtest.Own(sys.NewEventFD())(t)
	signal.Raise()
	blocker := pumpBlocker{entered: make(chan struct{}), released: make(chan struct{})}
	watch := &engine.Watch{FD: int(signal), Source: blocker, RecvEngine: idle, SendEngine: idle}
	require.NoError(t, watch.Want(sys.Readable))
	<-blocker.entered
	t.Cleanup(func() {
		watch.Stop()
		close(blocker.released)
	})
}

// scenario is a kind of traffic between two sides.
type scenario struct {
	styles      [2]style
	connections int
	policy      rc.RingPolicy
}

// play runs rounds of traffic until each connection has been on rings for long enough or, if the
// policy lets it, has left them often enough.
func (c scenario) play(t *testing.T, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	d := softtest.NewDevice(t)
	// Every connection is both busy and idle, so it moves whatever it has in flight.
	d.RC.Rings.BusyTransfers = 1 + random.Uint32N(8)
	d.RC.Rings.BusyTime = time.Hour
	d.RC.Rings.IdleTransfers = math.MaxUint32
	d.RC.Rings.IdleTime = time.Duration(100+random.IntN(900)) * time.Microsecond
	sides := [2]*side{newSide(t, d, c.styles[asClient], random), newSide(t, d, c.styles[asServer], random)}
	for i := range c.connections {
		fds := newSocketPair(t)
		terms := rc.Terms{Rings: c.policy, CRC: (int(seed)+i)%2 == 1}
		client := sides[asClient].addLink(c.connections, fds[0], asClient, terms)
		server := sides[asServer].addLink(c.connections, fds[1], asServer, terms)
		client.peer, server.peer = server, client
	}
	active := sides[:]
	ops := []provider.Opcode{provider.OpWrite, provider.OpRead, provider.OpFetchAdd}
	switch passive {
	case c.styles[asClient]:
		active = sides[asServer:]
	case c.styles[asServer]:
		active = sides[:asServer]
	default:
		ops = append(ops, provider.OpSend, provider.OpSendImmediate)
		blockPump(t, d)
	}
	stop := softtest.Own(sys.NewEventFD())(t)
	deadline := time.Now().Add(softtest.Timeout)
	for wanted := 8; wanted > 0; {
		require.True(t, time.Now().Before(deadline), "the connections do not move")
		for _, s := range active {
			for _, l := range s.links {
				l.receiveWindow = []int{1, window}[random.IntN(2)]
				l.planRound(random, ops)
			}
		}
		playRound(t, stop, active...)
		if c.hasProgressed(active[0].links) {
			wanted--
		}
	}
}

// hasProgressed reports whether the links are all on rings or, if the policy lets them leave, have
// all left rings since it last reported true.
func (c scenario) hasProgressed(links []*link) bool {
	for _, l := range links {
		if (c.policy == rc.RingsAlways && !l.wasOnRings) || (c.policy == rc.RingsWhileBusy && !l.hasLeft) {
			return false
		}
	}
	for _, l := range links {
		l.hasLeft = false
	}
	return true
}

// RDMALOOP_TEST_SEEDS sets how many seeds each scenario is played with.
func TestTrafficArrivesWholeAndInOrderOnRingsAndAcrossMoves(t *testing.T) {
	seeds, err := strconv.Atoi(os.Getenv("RDMALOOP_TEST_SEEDS"))
	if err != nil {
		seeds = 1
	}
	// That is more than an engine polls without ever letting one rest.
	const many = 12
	policyNames := map[rc.RingPolicy]string{rc.RingsAlways: "staying", rc.RingsWhileBusy: "moving"}
	for i, c := range []scenario{
		{styles: [2]style{sleeper, sleeper}, connections: 1},
		{styles: [2]style{poller, poller}, connections: 1},
		{styles: [2]style{splitSleeper, splitSleeper}, connections: 1},
		{styles: [2]style{passive, sleeper}, connections: 1},
		{styles: [2]style{poller, passive}, connections: 2},
		{styles: [2]style{sleeper, poller}, connections: many},
		{styles: [2]style{splitSleeper, sleeper}, connections: many},
	} {
		for _, c.policy = range []rc.RingPolicy{rc.RingsAlways, rc.RingsWhileBusy} {
			for seed := i; seed < i+seeds; seed++ {
				name := fmt.Sprintf("%d %s, %s and %s, seed %d",
					c.connections, policyNames[c.policy], c.styles[asClient], c.styles[asServer], seed)
				t.Run(name, func(t *testing.T) { c.play(t, uint64(seed)) })
			}
		}
	}
}

// On TCP either channel announces the peer's bytes, whichever CQ they are for.
func TestEitherChannelAloneWakesItsOwner(t *testing.T) {
	for armed, name := range []string{"receive", "send"} {
		t.Run(name, func(t *testing.T) {
			d := softtest.NewDevice(t)
			random := rand.New(rand.NewPCG(0, 0))
			split, other := newSide(t, d, splitSleeper, random), newSide(t, d, sleeper, random)
			fds := newSocketPair(t)
			split.addLink(1, fds[0], asClient, rc.Terms{Rings: rc.RingsAlways})
			peer := other.addLink(1, fds[1], asServer, rc.Terms{Rings: rc.RingsAlways})
			peer.AwaitCarrier(provider.CarrierSharedMemory)
			blockPump(t, d)
			// After this both engines look at the rings themselves, and ask for no doorbell. They have
			// also seen every ring of it so far.
			peer.Send(0, 8)
			for range 2 {
				for _, channel := range split.channels {
					_, _, err := channel.Next()
					require.NoError(t, err)
				}
			}

			require.NoError(t, split.cqs[armed].Arm())
			require.False(t, isReadable(split.channels[armed]))
			peer.Send(0, 8)
			require.True(t, isReadable(split.channels[armed]))
		})
	}
}

func isReadable(channel provider.CompChannel) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(channel.FD()), Events: unix.POLLIN}}, 0)
	return n > 0
}
