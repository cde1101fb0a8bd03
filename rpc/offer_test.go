package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const readWrite = qpactor.AllowRead | qpactor.AllowWrite

// ownMemory maps size bytes and registers them for the loops.
func ownMemory(t testing.TB, size int, rights qpactor.Rights, loops ...*loop.Loop) ([]byte, *qpactor.Region) {
	mem := must(syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	region, err := qpactor.Register(mem, rights, loops...)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, region.Close())
		testenv.Receive(t, region.Done())
		assert.NoError(t, syscall.Munmap(mem))
	})
	return mem, region
}

// lend returns a request that offers the parts, and a channel that hears of each run of its Returned.
func lend(parts ...qpactor.Buffer) (rpc.Request, chan bool) {
	returned := make(chan bool, 2)
	return rpc.Request{Offer: parts, Returned: func() { returned <- true }}, returned
}

func TestScatteredOffersAreReadAndWrittenAsOneRange(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{})
	for _, unit := range []int{10, 64 << 10} {
		ours, offered := ownMemory(t, 10*unit, readWrite, l)
		theirs, store := ownMemory(t, 10*unit, qpactor.AllowWrite, l)
		copy(ours, testenv.Pattern(1, len(ours)))
		before := slices.Clone(ours)
		request, returned := lend(offered.Buffer(7*unit, 2*unit), offered.Buffer(0, 0), offered.Buffer(unit, 3*unit))
		call, result := hold(testenv.Context(t), t, client, server, request)
		assert.Equal(t, 5*unit, call.Offered())

		require.NoError(t, call.ReadOffer(unit, store.Buffer(5*unit, 3*unit), store.Buffer(0, unit)))
		assert.True(t, bytes.Equal(slices.Concat(ours[8*unit:9*unit], ours[unit:4*unit]), slices.Concat(theirs[5*unit:8*unit], theirs[:unit])))

		copy(theirs, testenv.Pattern(2, len(theirs)))
		require.NoError(t, call.WriteOffer(unit, store.Buffer(0, 2*unit)))
		assert.ErrorIs(t, call.WriteOffer(4*unit, store.Buffer(0, unit+1)), qpactor.ErrOutOfBounds)
		assert.ErrorIs(t, call.ReadOffer(-1, store.Buffer(0, 1)), qpactor.ErrOutOfBounds)
		assert.Empty(t, returned)
		require.NoError(t, call.Reply(nil))
		require.NoError(t, testenv.Receive(t, result).err)
		assert.Len(t, returned, 1)
		copy(before[8*unit:], theirs[:unit])
		copy(before[unit:], theirs[unit:2*unit])
		assert.True(t, bytes.Equal(before, ours))
		assert.ErrorIs(t, call.WriteOffer(0, store.Buffer(0, 1)), rpc.ErrAnswered)
	}
}

func TestTheLargestOfferIsFilledFromPartsThatStraddleItsOwn(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{})
	mem, region := ownMemory(t, 4*rpc.MaxOffer, readWrite, l)
	source, want := 2*rpc.MaxOffer, testenv.Pattern(1, 2*rpc.MaxOffer)
	copy(mem[source:], want)
	var offer []qpactor.Buffer
	for i := range rpc.MaxOffer {
		offer = append(offer, region.Buffer(2*i, 2))
	}
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: offer})
	require.NoError(t, call.WriteOffer(0, region.Buffer(source, 1), region.Buffer(source+1, source-1)))
	require.NoError(t, call.Reply(nil))
	require.NoError(t, testenv.Receive(t, result).err)
	assert.Equal(t, want, mem[:source])
}

func TestAnOfferKeepsItsRegionsRights(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{})
	_, readOnly := ownMemory(t, 4096, qpactor.AllowRead, l)
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: []qpactor.Buffer{readOnly.Buffer(0, 8)}})
	assert.ErrorIs(t, call.WriteOffer(0, readOnly.Buffer(8, 8)), qpactor.ErrNoRight)
	require.NoError(t, call.Reply(nil))
	assert.NoError(t, testenv.Receive(t, result).err)

	require.NoError(t, readOnly.Close())
	request, returned := lend(readOnly.Buffer(0, 8))
	_, err := client.Do(testenv.Context(t), request)
	assert.ErrorContains(t, err, "offer part 0")
	assertFailed(t, err, qpactor.ErrReleased, false)
	assert.Len(t, returned, 1)
}

func TestACancelledOfferStaysLentUntilTheServerIsDoneOrGone(t *testing.T) {
	for name, finish := range map[string]func(*service, held){
		"answered": func(_ *service, call held) { _ = call.Reply(nil) },
		"gone":     func(server *service, _ held) { _ = server.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			client, server, l := pair(t, rpc.ServerConfig{})
			server.Handle(opHold, func(ctx context.Context, call *rpc.Call) {
				server.held <- held{call, ctx}
				<-t.Context().Done()
			})
			_, region := ownMemory(t, 4096, readWrite, l)
			ctx, cancel := context.WithCancel(t.Context())
			request, returned := lend(region.Buffer(0, 8))
			call, result := hold(ctx, t, client, server, request)
			cancel()
			assertFailed(t, testenv.Receive(t, result).err, context.Canceled, true)
			testenv.Receive(t, call.ctx.Done())
			assert.ErrorIs(t, call.WriteOffer(0, region.Buffer(8, 8)), context.Canceled)
			requireEcho(t, client, 1)
			assert.Empty(t, returned)

			finish(server, call)
			testenv.Receive(t, returned)
			require.NoError(t, client.Close())
			assert.Empty(t, returned)
			_ = call.Fail(nil)
		})
	}
}

func TestAnOfferFollowsItsRequestToAnotherServerAndLoop(t *testing.T) {
	stack, l, fallback := withFallback(t)
	serving := rig.NewLoop(t, loop.Config{})
	server := serve(t, serving, rpc.ServerConfig{Fallback: fallback})
	ours, offered := ownMemory(t, 4096, readWrite, l, fallback)
	theirs, store := ownMemory(t, 4096, 0, serving, fallback)
	copy(theirs, "stored")
	server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
		assert.NoError(t, call.WriteOffer(0, store.Buffer(0, 6)))
		assert.NoError(t, call.Reply(nil))
	})
	client := connect(t, l, rpc.ClientConfig{Fallback: fallback}, server.address)
	fetch := func(offset int) {
		must(client.Do(testenv.Context(t), rpc.Request{Method: opOther, Offer: []qpactor.Buffer{offered.Buffer(offset, 6)}}))
	}
	fetch(0)
	stack.RemoveDevices()
	testenv.Eventually(t, func() bool { peer, _ := client.Peer(); return peer.Fallback })
	fetch(6)
	assert.Equal(t, "storedstored", string(ours[:12]))
}

func TestPartsAreJoinedAndReleasedOnce(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{Conn: qpactor.Config{HighWater: 64 << 10}})
	mem, region := ownMemory(t, 1<<20, 0, l)
	copy(mem, testenv.Pattern(1, len(mem)))
	var released atomic.Int32
	reply := func(call held) error {
		pooled := must(call.Memory().NewBuffer(4))
		copy(pooled.Bytes(), "pool")
		err := call.ReplyParts([]qpactor.Buffer{qpactor.Bytes([]byte("head")), region.Buffer(1, len(mem)-1), pooled}, func() { released.Add(1) })
		assert.True(t, err == nil || pooled.Bytes() == nil, "a failed reply must release its pool buffers")
		return err
	}

	// Most of these have to wait for room.
	const calls = 4
	var inHand []held
	var results []<-chan outcome
	for range calls {
		call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
		inHand, results = append(inHand, call), append(results, result)
	}
	for _, call := range inHand {
		require.NoError(t, reply(call))
	}
	for _, result := range results {
		assert.True(t, bytes.Equal(slices.Concat([]byte("head"), mem[1:], []byte("pool")), testenv.Receive(t, result).reply))
	}
	assert.ErrorIs(t, reply(inHand[0]), rpc.ErrAnswered)
	require.NoError(t, server.Shutdown(testenv.Context(t)))
	assert.EqualValues(t, calls+1, released.Load())
}

func TestPartsMayBeTheRequestsOwnBytesEvenIfTheyHaveToWait(t *testing.T) {
	const calls, size = 24, 32 << 10
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{Conn: qpactor.Config{HighWater: size}})
	conn, seen := byHand(t, l, server, "slow")
	conn.Pause()
	for id := range uint32(calls) {
		require.NoError(t, conn.SendContext(testenv.Context(t), append(message(1, opHold, 1+id, 0), testenv.Pattern(int(1+id), size)...)))
		call := testenv.Receive(t, server.held)
		require.NoError(t, call.ReplyParts([]qpactor.Buffer{qpactor.Bytes(call.Body)}, nil))
	}
	require.Positive(t, server.Stats().ReplyBytes)
	conn.Resume()
	for range calls {
		reply := testenv.Receive(t, seen.Messages)
		assert.True(t, bytes.Equal(testenv.Pattern(int(reply[7]), size), reply[8:]), "the reply to request %d", reply[7])
	}
}

func TestAnAnswerDoesNotWaitForATransferButFollowsIt(t *testing.T) {
	clientLoop, l := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{Inline: true})
	server := serve(t, l, rpc.ServerConfig{})
	ours, offered := ownMemory(t, 4096, readWrite, clientLoop)
	theirs, store := ownMemory(t, 4096, 0, l)
	copy(theirs, "stored")
	call, result := hold(testenv.Context(t), t, connect(t, clientLoop, rpc.ClientConfig{}, server.address), server,
		rpc.Request{Offer: []qpactor.Buffer{offered.Buffer(0, 6)}})

	// The transfer cannot finish while the loop's callback runs.
	wrote, replied := make(chan error, 1), make(chan error, 1)
	require.NoError(t, l.Do(func() {
		go func() { wrote <- call.WriteOffer(0, store.Buffer(0, 6)) }()
		for !rpc.IsTransferring(call.Call) {
			runtime.Gosched()
		}
		reply := []byte("done")
		replied <- call.Reply(reply)
		clear(reply)
	}))
	require.NoError(t, testenv.Receive(t, replied))
	assert.Equal(t, outcome{reply: []byte("done")}, testenv.Receive(t, result))
	if err := testenv.Receive(t, wrote); !errors.Is(err, rpc.ErrAnswered) {
		assert.NoError(t, err)
		assert.Equal(t, "stored", string(ours[:6]))
	}
}

func TestAPartOf4GiBIsRefusedBeforeItIsSent(t *testing.T) {
	client, _, _ := pair(t, rpc.ServerConfig{})
	huge := must(syscall.Mmap(-1, 0, 4<<30, syscall.PROT_NONE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	defer func() { assert.NoError(t, syscall.Munmap(huge)) }()
	_, err := client.Do(testenv.Context(t), rpc.Request{Offer: []qpactor.Buffer{qpactor.Bytes(huge)}})
	assertFailed(t, err, qpactor.ErrTooLarge, false)
}

func TestInAGroupEachClientHasOneLoopAndClientsTakeTurns(t *testing.T) {
	l, server := rig.NewLoop(t, loop.Config{}), newService(t, rpc.ServerConfig{})
	address := must(server.ListenGroup(rig.NewGroup(t, 2, loop.Config{}), testenv.ListenAddr())).Addr().String()
	used := map[qpactor.Memory]bool{}
	for range 2 {
		client := connect(t, l, rpc.ClientConfig{}, address)
		withBulkConn(t, client)
		small, _ := hold(testenv.Context(t), t, client, server, rpc.Request{})
		large, _ := hold(testenv.Context(t), t, client, server, rpc.Request{Body: make([]byte, 65<<10)})
		assert.True(t, small.Memory() == large.Memory()) //nolint:testifylint // Equal would compare what they point to.
		used[small.Memory()] = true
		assert.NoError(t, errors.Join(small.Reply(nil), large.Reply(nil)))
	}
	assert.Len(t, used, 2)
}
