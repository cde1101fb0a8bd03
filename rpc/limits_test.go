package rpc_test

import (
	"context"
	"encoding/binary"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func awaitWaiting(t *testing.T, client *rpc.Client, calls int) {
	t.Helper()
	testenv.Eventually(t, func() bool { return client.Stats().Waiting == calls })
}

func TestCallsBeyondAClientsLimitWaitTheirTurn(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{MaxClientCalls: 1})
	call, _ := hold(testenv.Context(t), t, client, server, rpc.Request{})
	ctx, cancel := context.WithCancel(t.Context())
	givenUp := start(ctx, t, client, rpc.Request{Method: opHold})
	for i := range byte(3) {
		awaitWaiting(t, client, int(i)+1)
		start(testenv.Context(t), t, client, rpc.Request{Method: opHold, Body: []byte{i}})
	}
	awaitWaiting(t, client, 4)
	cancel()
	err := testenv.Receive(t, givenUp).err
	assertFailed(t, err, context.Canceled, false)
	assert.ErrorContains(t, err, "MaxClientCalls")

	for i := range byte(3) {
		assert.Equal(t, 1, server.Stats().InFlight)
		require.NoError(t, call.Reply(nil))
		call = testenv.Receive(t, server.held)
		assert.Equal(t, []byte{i}, call.Body)
	}
	require.NoError(t, call.Reply(nil))
}

func TestSmallCallsPassABulkRequestThatLacksRoom(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{MaxClientBytes: 100 << 10})
	bulk := rpc.Request{Method: opHold, Body: make([]byte, 200<<10)}
	call, _ := hold(testenv.Context(t), t, client, server, bulk)
	start(testenv.Context(t), t, client, bulk)
	awaitWaiting(t, client, 1)
	requireEcho(t, client, 4096)
	assert.InDelta(t, 200<<10, server.Stats().RequestBytes, 100)
	require.NoError(t, call.Reply(nil))
	require.NoError(t, testenv.Receive(t, server.held).Reply(nil))
}

func TestARequestBeyondTheServersLimitsIsSentAgainAndRunsOnce(t *testing.T) {
	for name, config := range map[string]rpc.ServerConfig{"calls": {MaxCalls: 1}, "bytes": {MaxBytes: 100 << 10}} {
		t.Run(name, func(t *testing.T) {
			first, server, l := pair(t, config)
			second, request := connect(t, l, rpc.ClientConfig{}, server.address), rpc.Request{Method: opHold, Body: make([]byte, 70<<10)}
			call, _ := hold(testenv.Context(t), t, first, server, request)
			result := start(testenv.Context(t), t, second, request)
			testenv.Eventually(t, func() bool { return second.Stats().Resent >= 2 })
			assert.Empty(t, server.held)

			require.NoError(t, call.Reply(nil))
			require.NoError(t, testenv.Receive(t, server.held).Reply([]byte("at last")))
			assert.Equal(t, outcome{reply: []byte("at last")}, testenv.Receive(t, result))
			assert.EqualValues(t, 2, server.Stats().Calls)
			assert.Equal(t, second.Stats().Resent, server.Stats().Refused)
		})
	}
}

func TestGoIsBounded(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{})
	client := connect(t, l, rpc.ClientConfig{MaxAsync: 1}, server.address)
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
	assertFailed(t, client.Go(t.Context(), rpc.Request{}, func([]byte, error) { t.Error("a refused call got a result") }), qpactor.ErrWouldBlock, false)
	require.NoError(t, call.Reply(nil))
	testenv.Receive(t, result)
	assert.NoError(t, testenv.Receive(t, start(t.Context(), t, client, rpc.Request{Method: opEcho})).err)
}

// greeting is a hello for a main connection, with limits of 256 calls and 16 MiB.
func greeting(version byte, name string) []byte {
	b := append([]byte("RRPC"), version, version, 0, 0)
	b = append(b, make([]byte, 16)...)
	copy(b[8:], name)
	return append(b, 0, 0, 1, 0, 1, 0, 0, 0)
}

func message(kind byte, method rpc.Method, id uint32, size int) []byte {
	b := binary.BigEndian.AppendUint16([]byte{kind, 0}, uint16(method))
	return append(binary.BigEndian.AppendUint32(b, id), make([]byte, size)...)
}

// byHand returns a connection on which a test writes the messages itself.
func byHand(t *testing.T, l *loop.Loop, server *service, name string) (*qpactor.Conn, *rig.Recorder) {
	seen := rig.NewRecorder()
	// Paused, it takes little more than one long message.
	config := qpactor.Config{PrivateData: greeting(1, name), HighWater: 100 << 10, RecvDepth: 4}
	return rig.Dial(t, l, server.address, config, seen.Handler()), seen
}

func TestAClientThatTakesNoRepliesSlowsOnlyItself(t *testing.T) {
	const limit, size, calls = 256 << 10, 128 << 10, 40
	healthy, server, l := pair(t, rpc.ServerConfig{MaxClientBytes: limit, MaxBytes: limit, Conn: qpactor.Config{HighWater: size, StallTimeout: 20 * brief()}})
	deaf, seen := byHand(t, l, server, "deaf")
	deaf.Pause()
	for id := range uint32(calls) {
		require.NoError(t, deaf.Send(message(1, opHold, 1+id, 0)))
	}
	testenv.Eventually(t, func() bool { return len(server.held) == calls })

	// One goroutine answers them all, and soon stops waiting for this client.
	dropped, reply := 0, make([]byte, size)
	for range calls {
		if err := (<-server.held).Reply(reply); err != nil {
			assert.ErrorIs(t, err, code(rpc.CodeBacklog))
			dropped++
		}
		assert.Less(t, server.Stats().ReplyBytes, int64(4*limit+size))
	}
	assert.Positive(t, dropped)
	requireEcho(t, healthy, 100<<10)

	// No more of its requests start until it reads.
	require.NoError(t, deaf.Send(message(1, opHold, 1+calls, 0)))
	testenv.Eventually(t, func() bool { return server.Stats().Refused == 1 })
	deaf.Resume()
	kinds := map[byte]int{}
	for range calls + 1 {
		kinds[testenv.Receive(t, seen.Messages)[0]]++
	}
	assert.Equal(t, map[byte]int{3: calls - dropped, 4: dropped, 5: 1}, kinds)
	testenv.Eventually(t, func() bool { return server.Stats().ReplyBytes == 0 })
}

func TestASmallReplyPassesBulkRepliesThatAreStuck(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	server := serve(t, l, rpc.ServerConfig{})
	main, seen := byHand(t, l, server, "two")
	asBulk, bulkSeen := greeting(1, "two"), rig.NewRecorder()
	asBulk[6] = 1
	bulk := rig.Dial(t, l, server.address, qpactor.Config{PrivateData: asBulk}, bulkSeen.Handler())
	require.NoError(t, bulk.Send(message(1, opEcho, 1, 0)))
	testenv.Receive(t, bulkSeen.Messages)
	bulk.Pause()

	const fetches, size = 4, 256 << 10
	for id := range uint32(fetches) {
		require.NoError(t, main.Send(message(1, opHold, 1+id, 0)))
		require.NoError(t, testenv.Receive(t, server.held).Reply(make([]byte, size)))
	}
	require.NoError(t, main.Send(message(1, opEcho, 9, 4096)))
	assert.Equal(t, message(3, 0, 9, 4096), testenv.Receive(t, seen.Messages))
	bulk.Resume()
	for range fetches {
		assert.Len(t, testenv.Receive(t, bulkSeen.Messages), 8+size)
	}
}

func TestABulkReplyMakesTheClientDialASecondConnection(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	call, result := hold(testenv.Context(t), t, client, server, rpc.Request{})
	assert.Equal(t, 1, client.Stats().Conns)
	require.NoError(t, call.Reply(make([]byte, 65<<10)))
	testenv.Receive(t, result)
	testenv.Eventually(t, func() bool { return client.Stats().Conns == 2 })
}

func TestThePeerIsTheSameOnBothConnectionsOfASession(t *testing.T) {
	client, server, _ := pair(t, rpc.ServerConfig{})
	withBulkConn(t, client)
	small, _ := hold(testenv.Context(t), t, client, server, rpc.Request{})
	large, _ := hold(testenv.Context(t), t, client, server, rpc.Request{Body: make([]byte, 65<<10)})
	assert.Equal(t, small.Peer(), large.Peer())
	assert.NoError(t, errors.Join(small.Reply(nil), large.Reply(nil)))
}

func TestWithoutASecondConnectionBulkTakesTheFirst(t *testing.T) {
	client, _, _ := pair(t, rpc.ServerConfig{Conn: qpactor.Config{MaxConns: 1}})
	requireEcho(t, client, 100<<10)
	testenv.Eventually(t, func() bool { return client.Stats().FailedDials == 1 })
	requireEcho(t, client, 100<<10)
	assert.Equal(t, rpc.ClientStats{Conns: 1, Sessions: 1, FailedDials: 1, Calls: 2}, client.Stats())
}

func TestAClientThatBreaksTheRulesLosesOnlyItsConnection(t *testing.T) {
	healthy, server, l := pair(t, rpc.ServerConfig{MaxClientCalls: 2, MaxClientBytes: 100 << 10})
	for name, messages := range map[string][][]byte{
		"empty":          {{}},
		"short request":  {{1, 0, 0}},
		"a reply":        {message(3, 0, 1, 0)},
		"an id twice":    {message(1, opHold, 1, 0), message(1, opHold, 1, 0)},
		"too many":       {message(1, opHold, 1, 0), message(1, opHold, 2, 0), message(1, opHold, 3, 0)},
		"too many bytes": {message(1, opHold, 1, 70<<10), message(1, opHold, 2, 70<<10)},
	} {
		conn, seen := byHand(t, l, server, name)
		for _, m := range messages {
			require.NoError(t, conn.Send(m))
		}
		assert.Error(t, testenv.Receive(t, seen.Closed, name))
		for range len(messages) - 1 {
			call := testenv.Receive(t, server.held)
			testenv.Receive(t, call.ctx.Done())
			assert.ErrorIs(t, call.Reply(nil), qpactor.ErrProtocol)
		}
		requireEcho(t, healthy, 1)
	}
	testenv.Eventually(t, func() bool { return server.Stats().Clients == 1 })

	strayBulk := greeting(1, "stray")
	strayBulk[6] = 1
	for _, data := range [][]byte{nil, greeting(2, "newer"), strayBulk} {
		_, err := qpactor.Dial(testenv.Context(t), l, server.address, qpactor.Config{PrivateData: data}, qpactor.Handler{})
		assert.ErrorIs(t, err, cmevents.ErrRejected)
	}
}

// fakeServer accepts as a server of rpc does, and gives each request to answer.
func fakeServer(t *testing.T, l *loop.Loop, answer func(c *qpactor.Conn, id uint32)) string {
	return rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{
		OnRequest: func(r *qpactor.Request) { _, _ = r.Accept(greeting(1, string(r.PrivateData()[8:24]))) },
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) { answer(c, binary.BigEndian.Uint32(m.Data[4:])) },
	})
}

func TestAServerThatBreaksTheRulesFailsTheCall(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	for _, wrong := range []func(id uint32) []byte{
		func(id uint32) []byte { return message(3, 0, id+1, 0) },
		func(id uint32) []byte { return message(1, 0, id, 0) },
		func(uint32) []byte { return []byte{3} },
	} {
		client := connect(t, l, rpc.ClientConfig{}, fakeServer(t, l, func(c *qpactor.Conn, id uint32) { _ = c.Send(wrong(id)) }))
		_, err := client.Call(testenv.Context(t), opEcho, nil)
		assertFailed(t, err, qpactor.ErrProtocol, true)
	}
}
