//go:build linux

package soft

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

// congested returns a server whose peer has read nothing, and how many of its sends have completed.
func congested(t *testing.T, patience time.Duration) (server *end, p *peer, completed int) {
	d := testDevice(t)
	d.timeouts.patience, d.timeouts.linger = patience, time.Hour
	server = newEnd(t, d)
	request := siwRequest()
	request.Extension = iwarp.ExtensionVersion
	p, _ = foreignClient(t, server, request, generous())
	for range depth {
		server.send(0, maxPayload)
	}
	completed, err := server.cq.Poll(make([]provider.Completion, depth))
	require.NoError(t, err)
	require.Positive(t, completed)
	return server, p, completed
}

// readWhileTalking counts the messages up to the stream's end. Its writes would reset a socket that was simply closed.
func (p *peer) readWhileTalking() (arrived int) {
	var stream bytes.Buffer
	for err := error(nil); err == nil; _, err = io.CopyN(&stream, p.conn, maxPayload) {
		_, _ = p.conn.Write(tagged(iwarp.OpWrite, 1, 0, "")) // It fails once the server has gone.
	}
	for frame := iwarp.NextFrame(stream.Bytes()); frame != nil; frame = iwarp.NextFrame(stream.Bytes()) {
		var segment iwarp.Segment
		require.NoError(p.t, segment.Parse(stream.Next(len(frame)), false))
		arrived += flag(segment.Last)
	}
	return arrived
}

func TestDisconnectReturnsAtOnceAndItsEventFollowsTheLastByte(t *testing.T) {
	server, p, completed := congested(t, time.Hour)
	require.NoError(t, server.id.Disconnect())
	server.noEvent()
	assert.GreaterOrEqual(t, p.readWhileTalking(), completed)
	server.event(provider.EventDisconnected)
}

func TestDeliveryCanBeWaitedFor(t *testing.T) {
	server, p, completed := congested(t, time.Hour)
	require.NoError(t, server.id.Disconnect())
	delivered := make(chan struct{})
	go func() {
		defer close(delivered)
		server.id.AwaitDelivery()
	}()
	select {
	case <-delivered:
		assert.Fail(t, "the wait ended while the peer had taken nothing")
	case <-time.After(50 * time.Millisecond):
	}
	assert.GreaterOrEqual(t, p.readWhileTalking(), completed)
	<-delivered
}

func TestTheEventOfADisconnectComesThoughThePeerTakesNothing(t *testing.T) {
	server, p, completed := congested(t, time.Millisecond)
	require.NoError(t, server.id.Disconnect())
	server.event(provider.EventDisconnected)
	assert.GreaterOrEqual(t, p.readWhileTalking(), completed)
	server.noEvent()
}

func TestWhatCompletedBeforeADisconnectOutlivesTheID(t *testing.T) {
	server, p, completed := congested(t, time.Hour)
	require.NoError(t, server.id.Disconnect())
	require.NoError(t, server.qp.Close())
	require.NoError(t, server.id.Close())
	assert.GreaterOrEqual(t, p.readWhileTalking(), completed)
}

func TestWhatCompletedBeforeADisconnectOutlivesTheSocket(t *testing.T) {
	server, p, completed := congested(t, time.Hour)
	require.NoError(t, server.id.Disconnect())
	// The provider's last channel does this as it closes.
	server.dev.pump.value.lingerers.endAll()
	assert.GreaterOrEqual(t, p.readWhileTalking(), completed)
}

func TestClosingEverythingLeavesNoSocketToAStoppedPeer(t *testing.T) {
	// The test device counts the descriptors.
	server, _, _ := congested(t, time.Hour)
	require.NoError(t, server.id.Disconnect())
}
