package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func TestAnOffersRightsHoldAgainstAServerThatIgnoresThem(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := newKeeper(t, l)
	client := connect(t, l, rpc.ClientConfig{}, server.address)
	eachShape(t, func(t *testing.T, s shape) {
		ctx, secret := testenv.Context(t), bytes.Repeat([]byte{'S'}, s.span())
		mem := bytes.Clone(secret)
		for _, rights := range []qpactor.Rights{qpactor.AllowRead, qpactor.AllowWrite} {
			result := start(ctx, t, client, rpc.Request{Offer: s.of(qpactor.Bytes(mem)), OfferRights: rights})
			request := testenv.Receive(t, server.requests)
			assert.Equal(t, rights, request.offer[0].Rights)
			if rights == qpactor.AllowRead {
				server.scribble(ctx, request.offer[0])
			} else {
				assert.Nil(t, server.peek(ctx, request.offer[0]))
			}
			request.reply()
			require.NoError(t, testenv.Receive(t, result).err)
			assert.True(t, bytes.Equal(secret, mem))
		}
	})
	_, err := client.Do(testenv.Context(t), rpc.Request{Offer: []qpactor.Buffer{qpactor.Bytes([]byte{1})}, OfferRights: qpactor.AllowAtomic})
	assert.ErrorContains(t, err, "Request.OfferRights")
}

func TestReadOnlyMemoryCanBeOfferedAndAWriteToItFailsTheCall(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	eachShape(t, func(t *testing.T, s shape) {
		mem := must(syscall.Mmap(-1, 0, s.span(), syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANON))
		defer func() { assert.NoError(t, syscall.Munmap(mem)) }()
		request := rpc.Request{Offer: s.of(qpactor.Bytes(mem))}
		call, result := hold(testenv.Context(t), t, client, server, request)
		require.NoError(t, call.ReadOffer(0, qpactor.Bytes(make([]byte, s.offered()))))
		require.NoError(t, call.Reply(nil))
		require.NoError(t, testenv.Receive(t, result).err)

		call, result = hold(testenv.Context(t), t, client, server, request)
		_ = call.WriteOffer(0, qpactor.Bytes([]byte("x")))
		_ = call.Reply(nil)
		err := testenv.Receive(t, result).err
		require.Error(t, err)
		if s.parts > 1 {
			assertFailed(t, err, os.ErrPermission, true)
		}
	})
}

func TestARegionsOwnKeyIsSharedOnlyOnRequest(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := newKeeper(t, l)
	_, open := ownMemory(t, 4096, readWrite, l)
	_, private := ownMemory(t, 4096, 0, l)
	keyOf := func(region *qpactor.Region) uint32 { return must(region.RemoteOn(rig.MemoryOn(t, l))).Key }
	for _, share := range []bool{false, true} {
		client := connect(t, l, rpc.ClientConfig{ShareRegionKeys: share}, server.address)
		result := start(testenv.Context(t), t, client, rpc.Request{Offer: []qpactor.Buffer{open.Buffer(8, 8), private.Buffer(8, 8)}})
		request := testenv.Receive(t, server.requests)
		assert.Equal(t, share, request.offer[0].Key == keyOf(open))
		assert.NotEqual(t, keyOf(private), request.offer[len(request.offer)-1].Key)
		assert.ErrorIs(t, open.Revoke(), qpactor.ErrInUse)
		request.reply()
		require.NoError(t, testenv.Receive(t, result).err)
	}
}

func TestAHookMayReplaceTheOffer(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{Hook: func(_ context.Context, request *rpc.Request) func(error) {
		request.Offer = []qpactor.Buffer{qpactor.Bytes(make([]byte, 5))}
		return nil
	}}, server.address)
	_, region := ownMemory(t, 4096, 0, l)
	call, _ := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: []qpactor.Buffer{region.Buffer(0, 9)}})
	assert.Equal(t, 5, call.Offered())
	assert.NoError(t, region.Revoke())
}

func TestStagingMemoryIsReusedAndThenGivenBack(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{}, server.address)
	withBulkConn(t, client)
	before := l.Stats().RegisteredBytes
	s := shape{parts: 1024, size: 4 << 10}
	request := rpc.Request{Offer: s.of(qpactor.Bytes(make([]byte, s.span()))), OfferRights: qpactor.AllowRead}
	stages := func() int { return int(l.Stats().RegisteredBytes-before) / s.offered() }
	for range 3 {
		call, result := hold(testenv.Context(t), t, client, server, request)
		assert.Equal(t, 1, stages())
		require.NoError(t, call.Reply(nil))
		require.NoError(t, testenv.Receive(t, result).err)
	}
	testenv.Eventually(t, func() bool { return stages() == 0 })
}

// troubledPair returns a client whose stack fails a call for as long as the flag is set.
func troubledPair(t *testing.T, config rpc.ClientConfig, call faulty.Call, err error) (*rpc.Client, *service, *atomic.Bool) {
	stack, name := rig.Faulty(t, faulty.Config{})
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{})
	client, failing := connect(t, rig.NewLoop(t, loop.Config{Provider: name}), config, server.address), new(atomic.Bool)
	withBulkConn(t, client)
	stack.SetHook(func(c faulty.Call) error {
		if c == call && failing.Load() {
			return err
		}
		return nil
	})
	return client, server, failing
}

func TestAnOfferThatCannotBeRegisteredFailsOnlyItsCall(t *testing.T) {
	client, _, failing := troubledPair(t, rpc.ClientConfig{}, faulty.Register, syscall.ENOMEM)
	failing.Store(true)
	request, returned := lend(qpactor.Bytes(make([]byte, 96<<10)))
	_, err := client.Do(testenv.Context(t), request)
	assertFailed(t, err, syscall.ENOMEM, false)
	assert.Len(t, returned, 1)
	failing.Store(false)
	requireEcho(t, client, 1)
}

func TestAnOfferWaitsForTheMemoryOfOthers(t *testing.T) {
	client, server, failing := troubledPair(t, rpc.ClientConfig{}, faulty.Register, syscall.ENOMEM)
	request := rpc.Request{Method: opEcho, Offer: []qpactor.Buffer{qpactor.Bytes(make([]byte, 96<<10))}}
	first, _ := hold(testenv.Context(t), t, client, server, request)
	failing.Store(true)
	waiting := start(testenv.Context(t), t, client, request)
	testenv.Eventually(t, func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), brief())
		defer cancel()
		_, err := client.Do(ctx, request)
		return errors.Is(err, syscall.ENOMEM) && errors.Is(err, context.DeadlineExceeded)
	})
	assert.Empty(t, waiting)
	failing.Store(false)
	require.NoError(t, first.Reply(nil))
	assert.NoError(t, testenv.Receive(t, waiting).err)
}

func TestAnOfferThatNeverFitsFailsEvenBesideOthers(t *testing.T) {
	client, server, failing := troubledPair(t, rpc.ClientConfig{Conn: qpactor.Config{StallTimeout: 5 * brief()}}, faulty.Register, syscall.ENOMEM)
	request := rpc.Request{Offer: []qpactor.Buffer{qpactor.Bytes(make([]byte, 96<<10))}}
	hold(testenv.Context(t), t, client, server, request)
	failing.Store(true)
	assertFailed(t, testenv.Receive(t, start(t.Context(), t, client, request)).err, syscall.ENOMEM, false)
}

func TestAnOfferStaysLentWhileItsKeyCannotBeRevoked(t *testing.T) {
	stack, name := rig.Faulty(t, faulty.Config{})
	l := rig.NewLoop(t, loop.Config{Provider: name})
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{}, server.address)
	_, region := ownMemory(t, 96<<10, 0, l)
	request, returned := lend(region.Buffer(0, 96<<10))
	call, result := hold(testenv.Context(t), t, client, server, request)
	stack.KeepOpen("MR")
	defer stack.KeepOpen("")
	require.NoError(t, call.Reply(nil))
	err := testenv.Receive(t, result).err
	assertFailed(t, err, syscall.EIO, true)
	assert.ErrorContains(t, err, "stays lent until Request.Returned")

	// Close returns only once another try at the key has failed.
	require.NoError(t, client.Close())
	assert.ErrorIs(t, region.Revoke(), qpactor.ErrInUse)
	assert.Empty(t, returned)
	stack.KeepOpen("")
	testenv.Receive(t, returned)
	assert.NoError(t, region.Revoke())
}

func BenchmarkOffer(b *testing.B) {
	for _, s := range []shape{{"", 1, 64}, {"", 1, 16 << 10}, {"", 1, 1 << 20}, {"", 256, 256}, {"", 256, 4 << 10}} {
		for _, share := range []bool{true, false} {
			b.Run(fmt.Sprintf("%dx%d/shared=%t", s.parts, s.size, share), func(b *testing.B) { benchmarkOffer(b, s, share) })
		}
	}
}

func benchmarkOffer(b *testing.B, s shape, share bool) {
	l, serving := rig.NewLoop(b, loop.Config{}), rig.NewLoop(b, loop.Config{})
	server := serve(b, serving, rpc.ServerConfig{})
	stored, store := ownMemory(b, s.offered()+1, 0, serving)
	copy(stored, testenv.Pattern(1, len(stored)))
	var turn atomic.Int32
	server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
		// Each call brings other bytes than the last.
		assert.NoError(b, call.WriteOffer(0, store.Buffer(int(turn.Add(1)%2), s.offered())))
		assert.NoError(b, call.Reply(nil))
	})
	_, region := ownMemory(b, s.span(), qpactor.AllowWrite, l)
	client := connect(b, l, rpc.ClientConfig{ShareRegionKeys: share}, server.address)
	withBulkConn(b, client)
	request := rpc.Request{Method: opOther, Offer: s.of(region.Buffer(0, s.span()))}
	b.SetBytes(int64(s.offered()))
	for b.Loop() {
		must(client.Do(context.Background(), request))
	}
}

func TestEveryKindOfBufferCanBeOfferedAndStaysTheCallers(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{})
	// On a device that pins memory, the smaller is copied and the larger gets a key.
	for _, size := range []int{4 << 10, 64 << 10} {
		pooled := must(rig.MemoryOn(t, l).NewBuffer(size))
		_, region := ownMemory(t, size, 0, l)
		for kind, buffer := range map[string]qpactor.Buffer{
			"pooled": pooled, "region": region.Buffer(0, size), "bytes": qpactor.Bytes(make([]byte, size)),
		} {
			copy(buffer.Bytes(), testenv.Pattern(1, size))
			call, result := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: []qpactor.Buffer{buffer}})
			read := make([]byte, size)
			require.NoError(t, call.ReadOffer(0, qpactor.Bytes(read)), kind)
			require.NoError(t, call.WriteOffer(0, qpactor.Bytes(testenv.Pattern(2, size))), kind)
			require.NoError(t, call.Reply(nil), kind)
			require.NoError(t, testenv.Receive(t, result).err, kind)
			assert.True(t, bytes.Equal(testenv.Pattern(1, size), read), kind)
			assert.True(t, bytes.Equal(testenv.Pattern(2, size), buffer.Bytes()), kind)
		}
		pooled.Release()
	}
}
