package rpc_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

type batchFunc func(*rpc.Call, []rpc.Place) error

// eachWay runs a test for reading and for writing, each without rails and with them.
func eachWay(t *testing.T, test func(t *testing.T, config rpc.ClientConfig, move batchFunc)) {
	for name, move := range map[string]batchFunc{"read": (*rpc.Call).ReadOfferBatch, "write": (*rpc.Call).WriteOfferBatch} {
		t.Run(name, func(t *testing.T) {
			withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) { test(t, config, move) })
		})
	}
}

func withAndWithoutRails(t *testing.T, test func(t *testing.T, config rpc.ClientConfig)) {
	t.Run("no rails", func(t *testing.T) { test(t, rpc.ClientConfig{}) })
	t.Run("rails", func(t *testing.T) { test(t, rpc.ClientConfig{Rails: 2}) })
}

// moveForEver begins a transfer that moves the same bytes far more often than a test can wait for.
// It returns once that is under way.
func moveForEver(t *testing.T, call held, move batchFunc, buffer qpactor.Buffer) <-chan error {
	result := make(chan error, 1)
	go func() { result <- move(call.Call, slices.Repeat([]rpc.Place{{Buffer: buffer}}, 1<<14)) }()
	testenv.Eventually(t, func() bool { return rpc.IsTransferring(call.Call) })
	return result
}

func TestASmallTransferPassesALargeOne(t *testing.T) {
	// The second transfer is too long to take the main connection.
	const large, small = 4 << 20, 300 << 10
	eachWay(t, func(t *testing.T, config rpc.ClientConfig, move batchFunc) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		client := connect(t, l, config, server.address)
		withBulkConn(t, client)
		_, ours := ownMemory(t, large+small, 0, l)
		_, theirs := ownMemory(t, large+small, 0, l)

		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		request, returned := lend(ours.Buffer(0, large))
		first, _ := hold(ctx, t, client, server, request)
		endless := moveForEver(t, first, move, theirs.Buffer(0, large))

		second, result := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: []qpactor.Buffer{ours.Buffer(large, small)}})
		go func() {
			assert.NoError(t, move(second.Call, []rpc.Place{{Buffer: theirs.Buffer(large, small)}}))
			assert.NoError(t, second.Reply(nil))
		}()
		require.NoError(t, testenv.Receive(t, result).err)
		assert.Empty(t, endless, "the large transfer was over first")

		cancel()
		require.ErrorIs(t, testenv.Receive(t, endless), context.Canceled)
		testenv.Receive(t, returned)
	})
}

func TestCancelledTransfersStop(t *testing.T) {
	const calls, size = 8, 1 << 20
	eachWay(t, func(t *testing.T, config rpc.ClientConfig, move batchFunc) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		client := connect(t, l, config, server.address)
		_, ours := ownMemory(t, size, 0, l)
		_, theirs := ownMemory(t, size, 0, l)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var transfers []<-chan error
		var returns []chan bool
		for range calls {
			request, returned := lend(ours.Buffer(0, size))
			call, _ := hold(ctx, t, client, server, request)
			transfers = append(transfers, moveForEver(t, call, move, theirs.Buffer(0, size)))
			returns = append(returns, returned)
		}
		cancel()
		for i := range calls {
			require.ErrorIs(t, testenv.Receive(t, transfers[i]), context.Canceled)
			testenv.Receive(t, returns[i])
		}
		requireEcho(t, client, 1)
		assert.EqualValues(t, 1, client.Stats().Sessions)
	})
}

func TestABatchMovesScatteredPlaces(t *testing.T) {
	withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		client := connect(t, l, config, server.address)
		for seed, s := range append([]shape{{"many", 30, 70 << 10}}, shapes...) {
			dice := rand.New(rand.NewPCG(uint64(seed), 0))
			mem, ours := ownMemory(t, s.span(), 0, l)
			store, theirs := ownMemory(t, s.offered(), 0, l)
			copy(mem, testenv.Pattern(1, len(mem)))
			want := slices.Clone(mem)
			offered := s.gather(mem)
			call, result := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: s.of(ours.Buffer(0, len(mem)))})

			// The places lie anywhere, have gaps between them, and come in any order.
			var places []rpc.Place
			for offset := 0; offset < s.offered(); {
				size := min(dice.IntN(1+s.offered()>>dice.IntN(14)/8+8), s.offered()-offset)
				places = append(places, rpc.Place{Offset: offset, Buffer: theirs.Buffer(offset, size)})
				offset += size + dice.IntN(9)
			}
			dice.Shuffle(len(places), func(i, j int) { places[i], places[j] = places[j], places[i] })
			require.NoError(t, call.ReadOfferBatch(places))
			for _, p := range places {
				require.True(t, bytes.Equal(offered[p.Offset:][:p.Buffer.Len()], p.Buffer.Bytes()), s.name)
			}

			copy(store, testenv.Pattern(2, len(store)))
			beyond := []rpc.Place{{Buffer: theirs.Buffer(0, len(store))}, {Offset: s.offered(), Buffer: theirs.Buffer(0, 1)}}
			err := call.WriteOfferBatch(beyond)
			require.ErrorIs(t, err, qpactor.ErrOutOfBounds)
			require.ErrorContains(t, err, "place 1")
			require.NoError(t, call.WriteOfferBatch(nil))
			require.NoError(t, call.WriteOfferBatch(places))
			for _, p := range places {
				s.scatter(want, p.Offset, p.Buffer.Bytes())
			}
			require.NoError(t, call.Reply(nil))
			require.NoError(t, testenv.Receive(t, result).err)
			assert.True(t, bytes.Equal(want, mem), s.name)
		}
	})
}

func TestATransferThatIsRefusedFailsAloneAndAtOnce(t *testing.T) {
	withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		client := connect(t, l, config, server.address)
		mem := make([]byte, 2<<20)
		request := rpc.Request{Offer: []qpactor.Buffer{qpactor.Bytes(mem)}, OfferRights: qpactor.AllowRead}
		call, result := hold(testenv.Context(t), t, client, server, request)
		require.ErrorIs(t, call.WriteOffer(0, qpactor.Bytes(make([]byte, len(mem)))), qpactor.ErrNoRight)
		released := must(call.Memory().NewBuffer(100))
		released.Release()
		require.ErrorIs(t, call.ReadOffer(0, released), qpactor.ErrReleased)
		require.NoError(t, call.Reply(nil))
		require.NoError(t, testenv.Receive(t, result).err)
		assert.Zero(t, client.Stats().ConnsLost)
	})
}

func TestAnInlineHandlerThatMovesAnOfferNeverHangs(t *testing.T) {
	withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		client := connect(t, l, config, server.address)
		given := testenv.Pattern(1, 3<<20)
		mem := make([]byte, len(given))
		parked, result := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: []qpactor.Buffer{qpactor.Bytes(mem[:8])}})
		server.HandleInline(opOther, func(_ context.Context, call *rpc.Call) {
			target := call
			if call.Offered() == 0 {
				target = parked.Call
			}
			if err := target.WriteOffer(0, qpactor.Bytes(given[:target.Offered()])); err != nil {
				_ = call.Fail(err)
				return
			}
			_ = call.Reply(nil)
		})

		must(client.Call(testenv.Context(t), opOther, nil))
		require.NoError(t, parked.Reply(nil))
		require.NoError(t, testenv.Receive(t, result).err)

		must(client.Do(testenv.Context(t), rpc.Request{Method: opOther, Offer: []qpactor.Buffer{qpactor.Bytes(mem)}}))
		assert.True(t, bytes.Equal(given, mem))
	})
}

func TestATransferEndsThoughAnInlineHandlerOfItsClientWaitsForIt(t *testing.T) {
	const size = 3 << 20
	withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		client := connect(t, l, config, server.address)
		withBulkConn(t, client)
		// These stand for a lock that the writer holds, and that the inline handlers take.
		entered, written := make(chan bool, 2), make(chan struct{})
		server.HandleInline(opOther, func(ctx context.Context, call *rpc.Call) {
			entered <- true
			select {
			case <-written:
			case <-t.Context().Done():
			}
			echo(ctx, call)
		})
		call, result := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: []qpactor.Buffer{qpactor.Bytes(make([]byte, size))}})
		for _, onEachConnection := range []int{0, 100 << 10} {
			start(testenv.Context(t), t, client, rpc.Request{Method: opOther, Body: make([]byte, onEachConnection)})
			testenv.Receive(t, entered)
		}
		go func() {
			assert.NoError(t, call.WriteOffer(0, qpactor.Bytes(make([]byte, size))))
			close(written)
		}()
		testenv.Receive(t, written)
		require.NoError(t, call.Reply(nil))
		require.NoError(t, testenv.Receive(t, result).err)
	})
}

func TestRequestsWaitForAnEarlierInlineHandler(t *testing.T) {
	const calls = 60
	rig.EachDispatch(t, func(t *testing.T, dispatch loop.Config) {
		withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
			l := rig.NewLoop(t, dispatch)
			server := serve(t, l, rpc.ServerConfig{Logger: zap.NewNop()})
			client := connect(t, l, config, server.address)
			requireEcho(t, client, 1)
			var finished atomic.Int32
			server.HandleInline(opOther, func(ctx context.Context, call *rpc.Call) {
				runtime.Gosched()
				assert.EqualValues(t, call.Body[0], finished.Add(1)-1)
				if call.Body[0]%7 == 0 {
					panic("on purpose")
				}
				echo(ctx, call)
			})
			server.Handle(opEcho, func(ctx context.Context, call *rpc.Call) {
				assert.Greater(t, finished.Load(), int32(call.Body[0]))
				echo(ctx, call)
			})
			var results []<-chan outcome
			for i := range byte(calls) {
				for _, method := range []rpc.Method{opOther, opEcho} {
					results = append(results, start(testenv.Context(t), t, client, rpc.Request{Method: method, Body: []byte{i}}))
				}
			}
			for _, result := range results {
				testenv.Receive(t, result)
			}
			assert.EqualValues(t, calls, finished.Load())
		})
	})
}

func TestReturnWithinTakesAnOfferBackFromASilentServer(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	silent := newKeeper(t, l)
	// Only ReturnWithin can end this wait.
	client := connect(t, l, rpc.ClientConfig{Conn: qpactor.Config{PeerTimeout: -1}, ShareRegionKeys: true}, silent.address)
	_, ours := ownMemory(t, 16, readWrite, l)
	other := start(testenv.Context(t), t, client, rpc.Request{Offer: []qpactor.Buffer{ours.Buffer(8, 8)}})
	testenv.Receive(t, silent.requests)

	ctx, cancel := context.WithCancel(testenv.Context(t))
	request, returned := lend(ours.Buffer(0, 8))
	request.ReturnWithin = 10 * time.Millisecond
	result := start(ctx, t, client, request)
	testenv.Receive(t, silent.requests)
	cancel()
	assertFailed(t, testenv.Receive(t, result).err, context.Canceled, true)
	testenv.Receive(t, returned)
	assertFailed(t, testenv.Receive(t, other).err, rpc.ErrOfferOverdue, true)
}

func TestReturnWithinSparesAServerWhoseHandlerIsMerelySlow(t *testing.T) {
	withAndWithoutRails(t, func(t *testing.T, config rpc.ClientConfig) {
		l := rig.NewLoop(t, loop.Config{})
		server := serve(t, l, rpc.ServerConfig{})
		calls, over := make(chan *rpc.Call, 1), make(chan struct{})
		defer close(over)
		server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
			calls <- call
			<-over
		})
		client := connect(t, l, config, server.address)
		ctx, cancel := context.WithCancel(testenv.Context(t))
		request, returned := lend(qpactor.Bytes(make([]byte, 8)))
		request.Method = opOther
		request.ReturnWithin = time.Hour
		start(ctx, t, client, request)
		call := testenv.Receive(t, calls)
		cancel()
		testenv.Receive(t, returned)
		require.ErrorIs(t, call.WriteOffer(0, qpactor.Bytes([]byte("late"))), context.Canceled)
		assert.Equal(t, 1, client.Stats().InFlight)

		require.Error(t, call.Reply(nil))
		testenv.Eventually(t, func() bool { return client.Stats().InFlight == 0 })
		assert.Empty(t, returned, "the offer was returned twice")
		assert.EqualValues(t, 1, client.Stats().Sessions)

		_, err := client.Do(t.Context(), rpc.Request{ReturnWithin: -1})
		assert.ErrorContains(t, err, "ReturnWithin")
	})
}
