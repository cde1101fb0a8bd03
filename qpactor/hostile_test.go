package qpactor_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// impostor is a raw connection's Config that makes it pass for a managed one.
func impostor(oldest, newest uint8) qpactor.Config {
	hello := wire.Hello{Oldest: oldest, Newest: newest, Features: wire.KnownFeatures, Window: 4, FrameSize: 1024, MaxMessage: 1024}
	return qpactor.Config{Raw: true, PrivateData: hello.Encode()}
}

func frame(h wire.Header, payload int) []byte {
	b := make([]byte, wire.HeaderSize+payload)
	h.Put(b)
	return b
}

func TestAPeerThatBreaksTheProtocolLosesOnlyItsConnection(t *testing.T) {
	const window = 4
	server, clients, ends, replies := rig.NewLoop(t, loop.Config{}), rig.NewLoop(t, loop.Config{}), rig.NewRecorder(), rig.NewRecorder()
	address := rig.Listen(t, server, qpactor.Config{
		RecvDepth: window, HandshakeTimeout: time.Duration(testenv.Scale(500, 2000)) * time.Millisecond, StallTimeout: 300 * time.Millisecond,
	}, qpactor.Handler{OnMessage: rig.Echo, OnClose: ends.Handler().OnClose, OnOpen: func(c *qpactor.Conn) {
		if len(c.PrivateData()) == 0 {
			c.Pause()
			c.AfterFunc(time.Duration(testenv.Scale(100, 500))*time.Millisecond, c.Resume)
		}
	}})
	bystander := rig.Dial(t, clients, address, qpactor.Config{PrivateData: []byte{1}}, replies.Handler())
	empty, begun := frame(wire.Header{Kind: wire.Begin}, 0), frame(wire.Header{Kind: wire.Begin, Value: 64 << 20}, 10)
	control := func(signals wire.Signals) []byte {
		return frame(wire.Header{Kind: wire.Control, Value: uint32(signals)}, 0)
	}
	for words, frames := range map[string][][]byte{
		"shorter than its header":   {{1, 2, 3}},
		"Config.MaxMessageSize":     {frame(wire.Header{Kind: wire.Begin, Value: 1<<32 - 1}, 10)},
		"than it had credits for":   {empty, empty, empty, empty, empty},
		"sent nothing":              {},
		"unknown kind":              {frame(wire.Header{Kind: 99}, 0)},
		"more credits than":         {frame(wire.Header{Kind: wire.Control, Credits: 1}, 0)},
		"continues a message":       {frame(wire.Header{Kind: wire.More}, 1)},
		"began inside another":      {begun, begun},
		"where its message lacks":   {frame(wire.Header{Kind: wire.Begin, Value: 5}, 6)},
		"inside a message":          {begun, control(wire.End)},
		"after its end":             {control(wire.End), empty},
		"an end that was never":     {control(wire.EndSeen)},
		"bytes short for":           {begun},
		"a control frame with sign": {control(1 << 7)},
	} {
		c := rig.Dial(t, clients, address, impostor(1, 1), qpactor.Handler{})
		for _, f := range frames {
			require.NoError(t, c.Send(f))
		}
		testenv.Eventually(t, func() bool {
			assert.LessOrEqual(t, server.Stats().ReassemblyBytes, int64(64<<10))
			return len(ends.Closed) > 0
		})
		err := <-ends.Closed
		require.ErrorContains(t, err, words)
		if words != "bytes short for" {
			require.ErrorIs(t, err, qpactor.ErrProtocol)
		}
		require.NoError(t, bystander.Send(nil))
		testenv.Receive(t, replies.Messages)
	}
}

func TestTheHelloAgreesOnAVersion(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{})
	fromTheFuture := rig.Dial(t, l, address, impostor(1, 9), qpactor.Handler{})
	reply, err := wire.ParseHello(fromTheFuture.PrivateData())
	require.NoError(t, err)
	assert.EqualValues(t, wire.Version, reply.Newest)
	fromTheFuture.Abort(nil)

	err = dialError(t, l, address, impostor(8, 9))
	require.ErrorIs(t, err, cmevents.ErrRejected)
	assert.ErrorContains(t, err, "upgrade the older side")
}

func TestAPeerWithoutLongTransfersIsToldToUpgrade(t *testing.T) {
	const words = "lacks long transfers; upgrade that side"
	l := rig.NewLoop(t, loop.Config{})
	hello := wire.Hello{Oldest: 1, Newest: 1, Window: 4, FrameSize: 1024, MaxMessage: 1024}.Encode()

	err := dialError(t, l, rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{}), qpactor.Config{Raw: true, PrivateData: hello})
	require.ErrorIs(t, err, cmevents.ErrRejected)
	assert.ErrorContains(t, err, words, "as a dialler")

	old := rig.Listen(t, l, qpactor.Config{Raw: true}, qpactor.Handler{OnRequest: func(r *qpactor.Request) { _, _ = r.Accept(hello) }})
	err = dialError(t, l, old, qpactor.Config{})
	require.ErrorIs(t, err, qpactor.ErrProtocol)
	assert.ErrorContains(t, err, words, "as a listener")
}
