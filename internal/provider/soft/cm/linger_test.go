//go:build linux

package cm_test

import (
	"bytes"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

// messageSize fills one frame.
const messageSize = 65408

// congested returns a server whose peer has read nothing, and how many of its sends have completed.
func congested(t *testing.T, stall time.Duration) (server *softtest.End, p *softtest.Peer, completed int) {
	d := softtest.NewDevice(t)
	d.CM.Timeouts.LingerStall, d.CM.Timeouts.Linger = stall, time.Hour
	server = softtest.NewEnd(t, d)
	request := softtest.SiwRequest()
	request.Extension = iwarp.ExtensionVersion
	p, _ = softtest.ForeignClient(t, server, request, softtest.Generous())
	for range softtest.Depth {
		server.Send(0, messageSize)
	}
	completed, err := server.CQ.Poll(make([]provider.Completion, softtest.Depth))
	require.NoError(t, err)
	require.Positive(t, completed)
	return server, p, completed
}

// readWhileTalking counts the messages up to the stream's end. Its writes would reset a socket that was simply closed.
func readWhileTalking(p *softtest.Peer) (arrived int) {
	var stream bytes.Buffer
	for err := error(nil); err == nil; _, err = io.CopyN(&stream, p.Conn, messageSize) {
		_, _ = p.Conn.Write(softtest.Tagged(iwarp.OpWrite, 1, 0, "")) // It fails once the server has gone.
	}
	for frame := iwarp.NextFrame(stream.Bytes()); frame != nil; frame = iwarp.NextFrame(stream.Bytes()) {
		var segment iwarp.Segment
		require.NoError(p.T, segment.Parse(stream.Next(len(frame)), false))
		if segment.Last {
			arrived++
		}
	}
	return arrived
}

func TestDisconnectReturnsAtOnceAndItsEventFollowsTheLastByte(t *testing.T) {
	server, p, completed := congested(t, time.Hour)
	require.NoError(t, server.ID.Disconnect())
	server.NoEvent()
	assert.GreaterOrEqual(t, readWhileTalking(p), completed)
	server.Event(provider.EventDisconnected)
}

func TestDeliveryCanBeWaitedFor(t *testing.T) {
	server, p, completed := congested(t, time.Hour)
	require.NoError(t, server.ID.Disconnect())
	delivered := make(chan struct{})
	go func() {
		defer close(delivered)
		server.ID.AwaitDelivery()
	}()
	select {
	case <-delivered:
		assert.Fail(t, "the wait ended while the peer had taken nothing")
	case <-time.After(50 * time.Millisecond):
	}
	assert.GreaterOrEqual(t, readWhileTalking(p), completed)
	<-delivered
}

func TestTheEventOfADisconnectComesThoughThePeerTakesNothing(t *testing.T) {
	server, p, completed := congested(t, time.Millisecond)
	require.NoError(t, server.ID.Disconnect())
	server.Event(provider.EventDisconnected)
	assert.GreaterOrEqual(t, readWhileTalking(p), completed)
	server.NoEvent()
}

func TestWhatCompletedBeforeADisconnectOutlivesTheID(t *testing.T) {
	server, p, completed := congested(t, time.Hour)
	require.NoError(t, server.ID.Disconnect())
	require.NoError(t, server.QP.Close())
	require.NoError(t, server.ID.Close())
	assert.GreaterOrEqual(t, readWhileTalking(p), completed)
}

func TestWhatCompletedBeforeADisconnectOutlivesTheSocket(t *testing.T) {
	server, p, completed := congested(t, time.Hour)
	require.NoError(t, server.ID.Disconnect())
	// The provider's last channel does this as it closes.
	server.Device.CM.EndLingerers()
	assert.GreaterOrEqual(t, readWhileTalking(p), completed)
}

func TestClosingEverythingLeavesNoSocketToAStoppedPeer(t *testing.T) {
	// The test device counts the descriptors.
	server, _, _ := congested(t, time.Hour)
	require.NoError(t, server.ID.Disconnect())
}
