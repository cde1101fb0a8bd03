package rpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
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
	"github.com/rdmaloop/rdmaloop/rpc"
	"github.com/rdmaloop/rdmaloop/verbs"
)

var (
	withRails   = rpc.ClientConfig{Rails: 2, MaxBackoff: 20 * time.Millisecond}
	errCableCut = errors.New("the test has cut this connection")
)

// listenOnMorePorts gives a server a second port if the device has loopback addresses. It returns
// how many rails a session can then have. tests/interop/blobstore.sh uses two kernel devices.
func listenOnMorePorts(t testing.TB, server *service, l *loop.Loop) (rails int) {
	if !testenv.Host().IsLoopback() {
		return 1
	}
	must(server.Listen(l, "127.0.0.2:0"))
	return 2
}

// railed is a session that has all its rails.
type railed struct {
	t       *testing.T
	loop    *loop.Loop
	server  *service
	client  *rpc.Client
	session *rpc.Session
	rails   int
}

func newRailed(t *testing.T, config rpc.ClientConfig) *railed {
	r := &railed{t: t, loop: rig.NewLoop(t, loop.Config{})}
	r.server = serve(t, r.loop, rpc.ServerConfig{})
	r.rails = listenOnMorePorts(t, r.server, r.loop)
	r.client = connect(t, r.loop, config, r.server.address)
	r.session = sessionOf(t, r.client, r.server)
	r.awaitRails()
	return r
}

func (r *railed) awaitRails() {
	r.t.Helper()
	testenv.Eventually(r.t, func() bool {
		stats := r.client.Stats()
		return stats.Rails == r.rails && stats.Conns == r.rails+1 && len(rpc.ServerConnsOf(r.session)) == r.rails+1
	})
}

// cut ends the nth of the connections' ends, and waits until the connection has been replaced.
func (r *railed) cut(n int) {
	r.t.Helper()
	lost := r.client.Stats().ConnsLost
	ends := append(rpc.ConnsOf(r.client), rpc.ServerConnsOf(r.session)...)
	ends[n%len(ends)].Abort(errCableCut)
	testenv.Eventually(r.t, func() bool { return r.client.Stats().ConnsLost > lost })
	r.awaitRails()
}

func TestAnOfferIsStripedOverTheRailsAlsoAfterOneHasComeBack(t *testing.T) {
	const size = 4 << 20
	r := newRailed(t, withRails)
	mem, ours := ownMemory(t, size, 0, r.loop)
	store, theirs := ownMemory(t, size, 0, r.loop)
	for round := range 3 {
		call, result := hold(testenv.Context(t), t, r.client, r.server, rpc.Request{Offer: []qpactor.Buffer{ours.Buffer(0, size)}})
		assert.Same(t, r.session, call.Session())
		before := r.session.Rails()
		copy(store, testenv.Pattern(round, size))
		require.NoError(t, call.WriteOffer(0, theirs.Buffer(0, size)))
		clear(store)
		require.NoError(t, call.ReadOffer(0, theirs.Buffer(0, size)))
		require.NoError(t, call.Reply(nil))
		require.NoError(t, testenv.Receive(t, result).err)
		assert.True(t, bytes.Equal(testenv.Pattern(round, size), mem) && bytes.Equal(mem, store))

		var total uint64
		for i, rail := range r.session.Rails() {
			assert.Greater(t, rail.Bytes, before[i].Bytes, "rail %d carried nothing", i)
			total += rail.Bytes - before[i].Bytes
		}
		assert.EqualValues(t, 2*size, total)
		r.cut(1 + round%r.rails)
	}
}

func TestNoCallFailsOrRunsTwiceWhicheverConnectionIsLost(t *testing.T) {
	const callers, size = 6, 1 << 20
	var noticed atomic.Uint32
	config := withRails
	config.OnNotice = func(_ rpc.Peer, notice []byte) { assert.Equal(t, noticed.Add(1), binary.BigEndian.Uint32(notice)) }
	r := newRailed(t, config)

	var runs sync.Map
	r.server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
		_, again := runs.LoadOrStore(string(call.Body[:8]), true)
		assert.False(t, again, "a request ran twice")
		// The handler inverts the offer, so bytes that are stale or missing show.
		offered := make([]byte, call.Offered())
		assert.NoError(t, call.ReadOffer(0, qpactor.Bytes(offered)))
		invert(offered)
		assert.NoError(t, call.WriteOffer(0, qpactor.Bytes(offered)))
		if call.Body[7]%2 == 0 {
			assert.NoError(t, call.Reply(call.Body))
			return
		}
		pooled := must(call.Memory().NewBuffer(len(call.Body) - 8))
		copy(pooled.Bytes(), call.Body[8:])
		head := slices.Clone(call.Body[:8])
		assert.NoError(t, call.ReplyParts([]qpactor.Buffer{qpactor.Bytes(head), pooled}, func() { clear(head) }))
	})

	ctx, stop := context.WithCancel(t.Context())
	var busy sync.WaitGroup
	var calls atomic.Uint64
	for caller := range callers {
		busy.Go(func() {
			mem := make([]byte, []int{0, 100, size}[caller%3])
			for ctx.Err() == nil {
				number := calls.Add(1)
				body := append(binary.BigEndian.AppendUint64(nil, number), make([]byte, caller/3*(100<<10))...)
				want := testenv.Pattern(int(number), len(mem))
				copy(mem, want)
				invert(want)
				reply, err := r.client.Do(testenv.Context(t), rpc.Request{Method: opOther, Body: body, Offer: []qpactor.Buffer{qpactor.Bytes(mem)}})
				if !assert.NoError(t, err) || !assert.True(t, bytes.Equal(body, reply) && bytes.Equal(want, mem)) {
					return
				}
			}
		})
	}
	var notices uint32
	busy.Go(func() {
		for ctx.Err() == nil && r.session.NotifyContext(ctx, binary.BigEndian.AppendUint32(nil, notices+1)) == nil {
			notices++
		}
	})
	for n := range testenv.Scale(18, 8) {
		due := calls.Load() + callers
		testenv.Eventually(t, func() bool { return calls.Load() > due || t.Failed() })
		r.cut(n)
	}
	stop()
	busy.Wait()
	testenv.Eventually(t, func() bool { return noticed.Load() == notices && r.server.Stats().ReplyBytes == 0 })
	assert.EqualValues(t, 1, r.client.Stats().Sessions)
	assert.Equal(t, calls.Load()+1, r.server.Stats().Calls)
	t.Logf("%+v, %+v, %d notices", r.client.Stats(), r.server.Stats(), notices)
	require.NoError(t, r.server.Shutdown(testenv.Context(t)))
}

func invert(data []byte) {
	for i := range data {
		data[i] = ^data[i]
	}
}

// throughRelay returns a session whose main connection is the relay's stream 0, and whose first
// rail is its stream 1. The second rail goes straight to the server.
func throughRelay(t *testing.T, config rpc.ClientConfig) (*railed, *testenv.Relay) {
	testenv.Require(t, verbs.CapLoopbackAddress)
	r := &railed{t: t, loop: rig.NewLoop(t, loop.Config{}), rails: 2}
	r.server = serveAt(t, r.loop, rpc.ServerConfig{}, "127.0.0.2:0")
	relay := testenv.NewRelay(t, r.server.address)
	r.client = connect(t, r.loop, config, relay.Addr)
	r.session = sessionOf(t, r.client, r.server)
	r.awaitRails()
	return r, relay
}

func TestBytesThatLingerOnALostRailNeverLand(t *testing.T) {
	const size = 4 << 20
	config := withRails
	// The key then outlives the call, so that only the fence protects the memory.
	config.ShareRegionKeys = true
	r, relay := throughRelay(t, config)
	mem, ours := ownMemory(t, size, readWrite, r.loop)
	oldRail := rpc.ConnsOf(r.client)[1]
	call, result := hold(testenv.Context(t), t, r.client, r.server, rpc.Request{Offer: []qpactor.Buffer{ours.Buffer(0, size)}})

	other, _ := hold(t.Context(), t, r.client, r.server, rpc.Request{Offer: []qpactor.Buffer{qpactor.Bytes(make([]byte, size))}})

	release := relay.Hold(1)
	defer release()
	given := testenv.Pattern(1, size)
	go func() {
		assert.NoError(t, call.WriteOffer(0, qpactor.Bytes(given)))
		assert.NoError(t, call.Reply(nil))
	}()
	testenv.Eventually(t, func() bool { return r.session.Rails()[1].Bytes >= size/2 })
	assert.Empty(t, result, "the call was answered before its bytes had arrived")

	// Only the server's end fails, and word of that is held up. The client's end would still take
	// what the relay holds, so no slice may go again yet, however much else the other rail moves.
	releaseMain := relay.Hold(0)
	defer releaseMain()
	rpc.ServerConnsOf(r.session)[1].Abort(errCableCut)
	testenv.Eventually(t, func() bool { return len(r.session.Rails()) == 1 })
	require.NoError(t, other.WriteOffer(0, qpactor.Bytes(given)))
	require.Zero(t, r.server.Stats().SlicesResent)
	releaseMain()
	require.NoError(t, testenv.Receive(t, result).err)
	require.True(t, bytes.Equal(given, mem))
	require.Error(t, oldRail.Flush(testenv.Context(t)), "the client's end of the lost rail still works")
	assert.Positive(t, r.server.Stats().SlicesResent)

	clear(mem)
	release()
	r.awaitRails()
	assert.Equal(t, size, bytes.Count(mem, []byte{0}))
}

func TestWhatWasOnALostMainConnectionGoesAnotherWay(t *testing.T) {
	r, relay := throughRelay(t, withRails)
	ctx, cancel := context.WithCancel(testenv.Context(t))
	defer cancel()
	cancelled, _ := hold(ctx, t, r.client, r.server, rpc.Request{})
	answered, answer := hold(testenv.Context(t), t, r.client, r.server, rpc.Request{})

	release := relay.Hold(0)
	defer release()
	cancel()
	require.NoError(t, answered.Reply([]byte("kept")))
	unsent := start(testenv.Context(t), t, r.client, rpc.Request{Method: opEcho, Body: []byte("again")})
	rpc.ConnsOf(r.client)[0].Abort(errCableCut)

	assert.Equal(t, outcome{reply: []byte("kept")}, testenv.Receive(t, answer))
	assert.Equal(t, outcome{reply: []byte("again")}, testenv.Receive(t, unsent))
	testenv.Receive(t, cancelled.ctx.Done())
	release()
	r.awaitRails()
	requireEcho(t, r.client, 1)
	assert.EqualValues(t, 5, r.server.Stats().Calls, "the request in the relay must not start too")
}

func TestASessionEndsWithItsLastConnectionAndFindsTheServerAtAnotherAddress(t *testing.T) {
	r, relay := throughRelay(t, withRails)
	request, returned := lend(qpactor.Bytes(make([]byte, 8)))
	_, result := hold(testenv.Context(t), t, r.client, r.server, request)
	relay.Close()
	testenv.Eventually(t, func() bool { return r.client.Stats().ConnsLost == 2 })
	assert.Empty(t, result)

	r.session.End(nil)
	assert.True(t, rpc.MayHaveRun(testenv.Receive(t, result).err))
	testenv.Receive(t, returned)
	testenv.Eventually(t, func() bool { return r.client.Stats().Sessions == 2 })
	requireEcho(t, r.client, 1)
}

func TestARestartedServerDoesNotContinueASession(t *testing.T) {
	r := newRailed(t, withRails)
	_, result := hold(testenv.Context(t), t, r.client, r.server, rpc.Request{})
	require.NoError(t, r.server.Close())
	next := serveAgain(t, r.loop, r.server.address)
	err := testenv.Receive(t, result).err
	require.Error(t, err)
	assert.True(t, rpc.MayHaveRun(err))
	requireEcho(t, r.client, 1)
	assert.EqualValues(t, 1, next.Stats().Calls)

	// A client that believes in a session is turned away.
	join := greeting(1, "unknown")
	join[7] = 16
	_, err = qpactor.Dial(testenv.Context(t), r.loop, next.address, qpactor.Config{PrivateData: join}, qpactor.Handler{})
	require.ErrorContains(t, err, "rejected")
}

func TestAnAnswerThatCannotBeSentFailsItsCallWithRailsToo(t *testing.T) {
	config := withRails
	config.Conn.MaxMessageSize = 4 << 10
	r := newRailed(t, config)
	call, result := hold(testenv.Context(t), t, r.client, r.server, rpc.Request{})
	released := make(chan bool, 2)
	err := call.ReplyParts([]qpactor.Buffer{must(call.Memory().NewBuffer(8 << 10))}, func() { released <- true })
	require.ErrorIs(t, err, qpactor.ErrTooLarge)
	assertFailed(t, testenv.Receive(t, result).err, qpactor.ErrTooLarge, true)
	require.NoError(t, r.server.Shutdown(testenv.Context(t)))
	assert.Len(t, released, 1)
	assert.Zero(t, r.server.Stats().ReplyBytes)
}

func TestRailsAreCheckedAndNeedBothEnds(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	for _, config := range []rpc.ClientConfig{{Rails: -1}, {Rails: rpc.MaxRails + 1}, {Rails: 2, Conn: qpactor.Config{MaxMessageSize: 100}}} {
		_, err := rpc.NewClient(l, config, "host:1")
		require.ErrorAs(t, err, new(*verbs.LimitError))
	}
	// The keeper knows only the first release's messages.
	old := newKeeper(t, l)
	client := connect(t, l, withRails, old.address)
	result := start(testenv.Context(t), t, client, rpc.Request{Offer: []qpactor.Buffer{qpactor.Bytes(make([]byte, 8))}})
	request := testenv.Receive(t, old.requests)
	assert.Len(t, request.offer, 1)
	request.reply()
	require.NoError(t, testenv.Receive(t, result).err)
	assert.Zero(t, client.Stats().Rails)
}

func TestAClientThatMisusesTheNewerMessagesLosesOnlyItsSession(t *testing.T) {
	const sessions, notices, rails = 2, 8, 16
	client, server, l := pair(t, rpc.ServerConfig{})
	for i, c := range []struct {
		features byte
		message  []byte
	}{
		{0, message(13, 0, 1, 0)},
		{sessions, message(18, 0, 1, 0)},
		{sessions, message(8, 0, 0, 4)},
		{sessions, message(9, 0, 0, 0)},
		{sessions | notices, message(12, 0, 1, 0)},
		{sessions | rails, message(21, 0, 1, 0)},
		{sessions | rails, message(16, 0, 0, 7)},
		{sessions | rails, message(16, 0, 0, 0)},
		{sessions | rails, message(19, 0, 1, 0)},
	} {
		hello := greeting(1, fmt.Sprint("client ", i))
		hello[7] = c.features
		clear(hello[24:])
		seen := rig.NewRecorder()
		conn := rig.Dial(t, l, server.address, qpactor.Config{PrivateData: hello}, seen.Handler())
		require.NoError(t, conn.Send(c.message))
		require.Error(t, testenv.Receive(t, seen.Closed), "case %d", i)
	}
	requireEcho(t, client, 1)
	testenv.Eventually(t, func() bool { return server.Stats().Clients == 1 })
}

func TestACallOfAnEndedSessionDoesNotRunAgainAfterAShutdown(t *testing.T) {
	testenv.Require(t, verbs.CapLoopbackAddress)
	l := rig.NewLoop(t, loop.Config{})
	first, second := serveAt(t, l, rpc.ServerConfig{}, "127.0.0.2:0"), serve(t, l, rpc.ServerConfig{})
	relay := testenv.NewRelay(t, first.address)
	client := connect(t, l, withRails, relay.Addr, second.address)
	call, result := hold(testenv.Context(t), t, client, first, rpc.Request{})
	testenv.Eventually(t, func() bool { return len(rpc.ServerConnsOf(call.Session())) == 3 })

	// Word of the end is held up, so a goodbye on a rail would overtake it.
	release := relay.Hold(0)
	defer release()
	call.Session().End(nil)
	shutdown := make(chan error, 1)
	go func() { shutdown <- first.Shutdown(testenv.Context(t)) }()
	testenv.Eventually(t, func() bool { return len(rpc.ServerConnsOf(call.Session())) < 3 })
	release()
	testenv.Eventually(t, func() bool { return len(result)+len(second.held) > 0 })
	require.Empty(t, second.held, "the request ran twice")
	assert.True(t, rpc.MayHaveRun(testenv.Receive(t, result).err))
	assert.NoError(t, testenv.Receive(t, shutdown))
}

func TestWordOfASessionsEndOutlivesItsConnection(t *testing.T) {
	r, relay := throughRelay(t, withRails)
	_, result := hold(testenv.Context(t), t, r.client, r.server, rpc.Request{})
	main := rpc.ServerConnsOf(r.session)[0]
	sent := main.Stats().MessagesSent
	defer relay.Hold(0)()
	r.session.End(code(9))
	testenv.Eventually(t, func() bool { return main.Stats().MessagesSent > sent })
	rpc.ConnsOf(r.client)[0].Abort(errCableCut)
	assert.ErrorIs(t, testenv.Receive(t, result).err, code(9))
}

func TestARecallOutlivesItsConnection(t *testing.T) {
	r, relay := throughRelay(t, withRails)
	r.server.Handle(opHold, func(ctx context.Context, call *rpc.Call) {
		r.server.held <- held{call, ctx}
		<-t.Context().Done()
	})
	ctx, cancel := context.WithCancel(testenv.Context(t))
	defer cancel()
	request, returned := lend(qpactor.Bytes(make([]byte, 4<<20)))
	request.ReturnWithin = time.Hour
	call, _ := hold(ctx, t, r.client, r.server, request)

	// A slice stays under way until the recall has come on two connections.
	release := relay.Hold(1)
	defer release()
	written := make(chan error, 1)
	go func() { written <- call.WriteOffer(0, qpactor.Bytes(make([]byte, 4<<20))) }()
	testenv.Eventually(t, func() bool { return r.session.Rails()[1].Bytes >= 1<<20 })
	cancel()
	testenv.Receive(t, call.ctx.Done())
	rpc.ConnsOf(r.client)[0].Abort(errCableCut)
	testenv.Eventually(t, func() bool { return r.client.Stats().ConnsLost == 1 })
	release()
	_ = testenv.Receive(t, written) // Its last slice may have started before the cancel.
	testenv.Receive(t, returned)
}

func TestALaterSessionTriesOnlyAddressesAtWhichTheServerWasFound(t *testing.T) {
	testenv.Require(t, verbs.CapLoopbackAddress)
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{})
	listenOnMorePorts(t, server, l)
	// Two rails leave this address unused, so nothing shows that it leads to the same server.
	unproven := must(server.Listen(l, "127.0.0.3:0")).Addr().String()
	client := connect(t, l, withRails, server.address)
	testenv.Eventually(t, func() bool { return client.Stats().Rails == 2 })

	require.NoError(t, server.Close())
	stranger := serveAgain(t, l, unproven)
	failed := client.Stats().FailedDials
	testenv.Eventually(t, func() bool { return client.Stats().FailedDials > failed+12 || stranger.Stats().Sessions > 0 })
	assert.Zero(t, stranger.Stats().Sessions)
}

func TestMessagesAboutAnOfferThatACallLacksDoNoHarm(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{})
	hello := greeting(1, "no offer")
	hello[7] = 2 | 16
	clear(hello[24:])
	seen := rig.NewRecorder()
	conn := rig.Dial(t, l, server.address, qpactor.Config{PrivateData: hello}, seen.Handler())
	server.Handle(opOther, func(context.Context, *rpc.Call) { <-t.Context().Done() })
	keys := append(message(19, 0, 1, 0), 0, 1, 0, 0, 0, 1, 0, 1)
	keys[1] = 64
	keys = append(keys, must(qpactor.Remote{}.MarshalBinary())...)
	for _, m := range [][]byte{message(1, opOther, 1, 0), message(13, 0, 1, 0), keys} {
		require.NoError(t, conn.Send(m))
	}
	require.Error(t, testenv.Receive(t, seen.Closed))
	requireEcho(t, client, 1)
}

func TestLaterKeysCountAgainstTheClientsBytes(t *testing.T) {
	const parts, flagKeys = 2000, 64
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{MaxClientBytes: 100 << 10})
	hello := greeting(1, "many keys")
	hello[7] = 2 | 16
	clear(hello[24:])
	conn := rig.Dial(t, l, server.address, qpactor.Config{PrivateData: hello}, qpactor.Handler{})
	withKeys := func(kind byte, method rpc.Method, device uint32) []byte {
		m := message(kind, method, 1, 0)
		m[1] = flagKeys
		m = binary.BigEndian.AppendUint32(append(m, 0, 1), device)
		m = binary.BigEndian.AppendUint16(m, parts)
		return append(m, bytes.Repeat(must(qpactor.Remote{Length: 1}.MarshalBinary()), parts)...)
	}
	require.NoError(t, conn.Send(withKeys(1, opHold, 0)))
	call := testenv.Receive(t, server.held)
	for device := range uint32(4) {
		require.NoError(t, conn.Send(withKeys(19, 0, 1+device)))
	}
	testenv.Receive(t, call.ctx.Done())
	assert.ErrorContains(t, context.Cause(call.ctx), "MaxClientBytes")
	testenv.Eventually(t, func() bool { return server.Stats().InFlight == 0 && server.Stats().RequestBytes == 0 })
}

func TestASliceTakesTheRailThatIsNearestToItsMemory(t *testing.T) {
	const size = 512 << 10
	testenv.Require(t, verbs.CapLoopbackAddress)
	// Each rail is on a loop of its own, so a loop's buffers are far from the other rail.
	loops := []*loop.Loop{rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{})}
	r := &railed{t: t, server: serve(t, loops[0], rpc.ServerConfig{})}
	r.rails = listenOnMorePorts(t, r.server, loops[1])
	r.client = connect(t, loops[0], withRails, r.server.address)
	r.session = sessionOf(t, r.client, r.server)
	r.awaitRails()
	offer := []qpactor.Buffer{qpactor.Bytes(make([]byte, size))}
	call, _ := hold(testenv.Context(t), t, r.client, r.server, rpc.Request{Offer: offer})
	for i, l := range loops {
		buffer := must(rig.MemoryOn(t, l).NewBuffer(size))
		require.NoError(t, call.WriteOffer(0, buffer))
		buffer.Release()
		assert.EqualValues(t, size, r.session.Rails()[i].Bytes)
		assert.Zero(t, loops[0].Stats().UnexpectedCopyBytes+loops[1].Stats().UnexpectedCopyBytes)
	}
}
