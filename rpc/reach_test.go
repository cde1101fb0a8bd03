package rpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

// shape is an offer of so many parts of one size, with a gap of as many bytes before each.
type shape struct {
	name        string
	parts, size int
}

// On every stack the large one gets a key of its own, and the scattered one is copied.
var shapes = []shape{{"small", 1, 64}, {"large", 1, 96 << 10}, {"scattered", 40, 100}}

func eachShape(t *testing.T, test func(t *testing.T, s shape)) {
	for _, s := range shapes {
		t.Run(s.name, func(t *testing.T) { test(t, s) })
	}
}

// span is how much memory the offer lies in, with a gap behind it too.
func (s shape) span() int { return (2*s.parts + 1) * s.size }

func (s shape) offered() int { return s.parts * s.size }

func (s shape) of(whole qpactor.Buffer) (parts []qpactor.Buffer) {
	for i := range s.parts {
		parts = append(parts, whole.Slice((2*i+1)*s.size, (2*i+2)*s.size))
	}
	return parts
}

// gather returns the bytes of mem that are offered.
func (s shape) gather(mem []byte) (joined []byte) {
	for _, part := range s.of(qpactor.Bytes(mem)) {
		joined = append(joined, part.Bytes()...)
	}
	return joined
}

// scatter does to mem what a handler does that writes data at offset.
func (s shape) scatter(mem []byte, offset int, data []byte) {
	for i, b := range data {
		at := offset + i
		mem[(2*(at/s.size)+1)*s.size+at%s.size] = b
	}
}

// keptRequest is a request to a server that keeps its descriptors.
type keptRequest struct {
	offer []qpactor.Remote
	reply func()
}

// keeper is such a server, and a way to use the descriptors as any peer of the client's loop could.
type keeper struct {
	address  string
	requests chan keptRequest
	loop     *loop.Loop
	// door is a listener on the client's loop.
	door string
}

func newKeeper(t *testing.T, clientLoop *loop.Loop) *keeper {
	k := &keeper{requests: make(chan keptRequest, 16), loop: rig.NewLoop(t, loop.Config{})}
	k.door = rig.Listen(t, clientLoop, qpactor.Config{}, qpactor.Handler{})
	k.address = rig.Listen(t, k.loop, qpactor.Config{}, qpactor.Handler{
		OnRequest: func(r *qpactor.Request) { _, _ = r.Accept(greeting(1, string(r.PrivateData()[8:24]))) },
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			if m.Data[0] != 1 {
				return
			}
			// Its requests have a timeout and an offer, and nothing else.
			reply := message(3, 0, binary.BigEndian.Uint32(m.Data[4:]), 0)
			request := keptRequest{reply: func() { _ = c.Send(reply) }}
			for encoded := range slices.Chunk(m.Data[8+8+2:], qpactor.RemoteSize) {
				var part qpactor.Remote
				assert.NoError(t, part.UnmarshalBinary(encoded))
				request.offer = append(request.offer, part)
			}
			k.requests <- request
		},
	})
	return k
}

// use runs operate on a connection of its own, since an access that is refused ends the connection.
func (k *keeper) use(ctx context.Context, operate func(*qpactor.Conn) error) error {
	c, err := qpactor.Dial(ctx, k.loop, k.door, qpactor.Config{}, qpactor.Handler{})
	if err != nil {
		return err
	}
	defer c.Abort(nil)
	return operate(c)
}

// peek returns what a READ of part gives, whatever rights the descriptor admits to, or nil if it fails.
func (k *keeper) peek(ctx context.Context, part qpactor.Remote) []byte {
	part.Rights = readWrite
	got := make([]byte, part.Length)
	if k.use(ctx, func(c *qpactor.Conn) error { return c.Read(ctx, qpactor.Bytes(got), part, 0) }) != nil {
		return nil
	}
	return got
}

// scribble overwrites part if it can. The READ behind the WRITE returns once that has landed or failed.
func (k *keeper) scribble(ctx context.Context, part qpactor.Remote) {
	part.Rights = readWrite
	_ = k.use(ctx, func(c *qpactor.Conn) error {
		_ = c.Write(ctx, part, 0, qpactor.Bytes(bytes.Repeat([]byte{'!'}, int(part.Length))))
		return c.Read(ctx, qpactor.Bytes(make([]byte, 1)), part, 0)
	})
}

func TestAServerReachesOnlyWhatIsOfferedAndOnlyUntilItIsReturned(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := newKeeper(t, l)
	client := connect(t, l, rpc.ClientConfig{}, server.address)
	eachShape(t, func(t *testing.T, s shape) {
		ctx := testenv.Context(t)
		mem, region := ownMemory(t, s.span(), readWrite, l)
		copy(mem, bytes.Repeat([]byte{'S'}, len(mem)))
		s.scatter(mem, 0, bytes.Repeat([]byte{'o'}, s.offered()))
		before := slices.Clone(mem)
		result := start(ctx, t, client, rpc.Request{Offer: s.of(region.Buffer(0, len(mem)))})
		request := testenv.Receive(t, server.requests)
		part := request.offer[0]
		assert.Equal(t, int(part.Length), bytes.Count(server.peek(ctx, part), []byte{'o'}))

		beyond := part
		beyond.Addr, beyond.Length = part.Addr+part.Length, 8
		assert.NotContains(t, string(server.peek(ctx, beyond)), "S")
		request.reply()
		require.NoError(t, testenv.Receive(t, result).err)

		assert.Zero(t, bytes.Count(server.peek(ctx, part), []byte{'o'}))
		server.scribble(ctx, part)
		server.scribble(ctx, beyond)
		assert.True(t, bytes.Equal(before, mem), "the caller's memory has changed")
	})
}

func TestAKeptDescriptorOpensNoOfferToAnotherServer(t *testing.T) {
	honest, server, l := pair(t, rpc.ServerConfig{})
	nosy := newKeeper(t, l)
	client := connect(t, l, rpc.ClientConfig{}, nosy.address)
	eachShape(t, func(t *testing.T, s shape) {
		ctx := testenv.Context(t)
		mem, region := ownMemory(t, s.span(), readWrite, l)
		offer := rpc.Request{Offer: s.of(region.Buffer(0, len(mem)))}
		result := start(ctx, t, client, offer)
		kept := testenv.Receive(t, nosy.requests)
		kept.reply()
		require.NoError(t, testenv.Receive(t, result).err)

		secret := bytes.Repeat([]byte{'S'}, len(mem))
		copy(mem, secret)
		call, result := hold(ctx, t, honest, server, offer)
		assert.Zero(t, bytes.Count(nosy.peek(ctx, kept.offer[0]), []byte{'S'}))
		nosy.scribble(ctx, kept.offer[0])
		require.NoError(t, call.Reply(nil))
		require.NoError(t, testenv.Receive(t, result).err)
		assert.True(t, bytes.Equal(secret, mem))
	})
}

func TestAnyBufferCanBeOfferedAndKeepsWhatTheServerDidNotWrite(t *testing.T) {
	client, server, l := pair(t, rpc.ServerConfig{})
	other := rig.NewLoop(t, loop.Config{})
	eachShape(t, func(t *testing.T, s shape) {
		_, region := ownMemory(t, s.span(), 0, l)
		_, foreign := ownMemory(t, s.span(), 0, other)
		pooled := must(rig.MemoryOn(t, l).NewBuffer(s.span()))
		defer pooled.Release()
		for name, whole := range map[string]qpactor.Buffer{
			"a region with no rights": region.Buffer(0, s.span()), "another loop's region": foreign.Buffer(0, s.span()),
			"a pool's": pooled, "ordinary bytes": qpactor.Bytes(make([]byte, s.span())),
		} {
			want := testenv.Pattern(1, s.span())
			copy(whole.Bytes(), want)
			result := start(testenv.Context(t), t, client, rpc.Request{Method: opHold, Offer: s.of(whole)})
			var call held
			select {
			case call = <-server.held:
			case early := <-result:
				require.NoError(t, early.err, name)
			}
			seen := make([]byte, call.Offered())
			require.NoError(t, call.ReadOffer(0, qpactor.Bytes(seen)), name)
			assert.True(t, bytes.Equal(s.gather(want), seen), name)

			// A handler that fails may have written too.
			middle := testenv.Pattern(2, s.offered()/3)
			require.NoError(t, call.WriteOffer(7, qpactor.Bytes(middle)), name)
			require.NoError(t, call.Fail(code(1)))
			require.ErrorIs(t, testenv.Receive(t, result).err, code(1))
			s.scatter(want, 7, middle)
			assert.True(t, bytes.Equal(want, whole.Bytes()), name)
		}
	})
}

func TestCallsThatShareAnOfferKeepEachOthersWrites(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	eachShape(t, func(t *testing.T, s shape) {
		mem, region := ownMemory(t, s.span(), 0, rig.NewLoop(t, loop.Config{}))
		request, want := rpc.Request{Offer: s.of(region.Buffer(0, len(mem)))}, make([]byte, len(mem))
		first, firstResult := hold(testenv.Context(t), t, client, server, request)
		second, secondResult := hold(testenv.Context(t), t, client, server, request)
		for offset, call := range []held{first, second, first} {
			require.NoError(t, call.WriteOffer(offset, qpactor.Bytes([]byte{'a' + byte(offset)})))
		}
		require.NoError(t, second.Reply(nil))
		require.NoError(t, testenv.Receive(t, secondResult).err)
		require.NoError(t, first.Reply(nil))
		require.NoError(t, testenv.Receive(t, firstResult).err)
		s.scatter(want, 0, []byte("abc"))
		assert.True(t, bytes.Equal(want, mem))
	})
}

func TestAnOfferHoldsItsRegionUntilItIsReturned(t *testing.T) {
	eachShape(t, func(t *testing.T, s shape) {
		l := rig.NewLoop(t, loop.Config{})
		server := newKeeper(t, l)
		client := connect(t, l, rpc.ClientConfig{}, server.address)
		mem, region := ownMemory(t, s.span(), readWrite, l)
		copy(mem, testenv.Pattern(1, len(mem)))
		ctx, cancel := context.WithCancel(testenv.Context(t))
		request, returned := lend(s.of(region.Buffer(0, len(mem)))...)
		result := start(ctx, t, client, request)
		kept := testenv.Receive(t, server.requests)
		cancel()
		require.ErrorIs(t, testenv.Receive(t, result).err, context.Canceled)

		assert.ErrorIs(t, region.Revoke(), qpactor.ErrInUse)
		require.NoError(t, region.Close())
		assert.True(t, bytes.Equal(s.gather(mem)[:kept.offer[0].Length], server.peek(testenv.Context(t), kept.offer[0])))
		select {
		case <-region.Done():
			t.Error("the region was done while it was lent")
		default:
		}
		kept.reply()
		testenv.Receive(t, returned)
		testenv.Receive(t, region.Done())
	})
}

func TestGoHoldsAnOfferFromTheMomentOfTheCall(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server, proceed := serve(t, l, rpc.ServerConfig{}), make(chan bool)
	client := connect(t, l, rpc.ClientConfig{Hook: func(context.Context, *rpc.Request) func(error) { <-proceed; return nil }}, server.address)
	server.Handle(opOther, func(_ context.Context, call *rpc.Call) {
		assert.NoError(t, call.WriteOffer(0, qpactor.Bytes([]byte("late"))))
		assert.NoError(t, call.Reply(nil))
	})
	mem, region := ownMemory(t, 4096, readWrite, l)
	result := start(testenv.Context(t), t, client, rpc.Request{Method: opOther, Offer: []qpactor.Buffer{region.Buffer(0, 4)}})
	require.NoError(t, region.Close())
	close(proceed)
	require.NoError(t, testenv.Receive(t, result).err)
	assert.Equal(t, "late", string(mem[:4]))
}
