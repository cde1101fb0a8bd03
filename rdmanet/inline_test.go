package rdmanet_test

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

const inlineRefusal = "an inline callback cannot wait"

// inlinePair is two ends of a stream, with their listener, on one inline loop.
type inlinePair struct {
	loop           *loop.Loop
	listener       net.Listener
	client, server *rdmanet.Conn
}

func newInlinePair(t *testing.T) *inlinePair {
	p := &inlinePair{loop: rig.NewLoop(t, loop.Config{Inline: true})}
	p.listener = listen(t, rdmanet.ListenConfig{Loop: p.loop})
	p.client, p.server = dial(t, rdmanet.Dialer{Loop: p.loop}, p.listener), accept(t, p.listener)
	return p
}

// inCallback returns the result of f, which it runs as a callback of the loop.
func (p *inlinePair) inCallback(t *testing.T, f func() error) error {
	result := make(chan error, 1)
	require.NoError(t, p.loop.Do(func() { result <- f() }))
	return testenv.Receive(t, result, "the callback's return")
}

func TestAnInlineCallbackReadsWhatHasArrivedAndIsRefusedTheRest(t *testing.T) {
	p := newInlinePair(t)
	upload(t, p.client, p.server, 1)
	read := func() error { return readByte(p.server) }
	assert.NoError(t, p.inCallback(t, read))
	assert.ErrorContains(t, p.inCallback(t, read), inlineRefusal)

	other := inBackground(read)
	assert.ErrorContains(t, p.inCallback(t, read), inlineRefusal)
	must(p.client.Write([]byte("x")))
	assert.NoError(t, other())
}

func TestAnInlineCallbackWritesWhatFitsAndIsRefusedTheRest(t *testing.T) {
	p := newInlinePair(t)
	data, accepted := must(io.ReadAll(pattern(4<<20))), 0
	assert.ErrorContains(t, p.inCallback(t, func() (err error) {
		accepted, err = p.client.Write(data)
		return err
	}), inlineRefusal)
	require.NotZero(t, accepted)
	require.NoError(t, p.client.CloseWrite())
	assert.NoError(t, readPattern(p.server, int64(accepted)))
}

func TestAnInlineCallbackDoesNotWaitBehindAnotherWrite(t *testing.T) {
	p := newInlinePair(t)
	result := stall(t, p.client, p.server)
	assert.ErrorContains(t, p.inCallback(t, func() error {
		_, err := p.client.Write([]byte("x"))
		return err
	}), inlineRefusal)

	err := p.inCallback(t, p.client.Close)
	assert.ErrorIs(t, err, rdmanet.ErrUndelivered)
	assert.ErrorContains(t, err, inlineRefusal)
	accepted, _ := result()
	assert.NoError(t, readPattern(p.server, accepted), "delivery goes on in the background")
}

func TestAnInlineCallbackIsRefusedAnAcceptOrADial(t *testing.T) {
	p := newInlinePair(t)
	mixed, _ := listenMixed(t, rdmanet.ListenConfig{Loop: p.loop, Fallback: &rdmanet.Fallback{}})
	dialWith := func(fallback *rdmanet.Fallback) func() (net.Conn, error) {
		return func() (net.Conn, error) {
			return (&rdmanet.Dialer{Loop: p.loop, Fallback: fallback}).Dial("tcp", p.listener.Addr().String())
		}
	}
	for name, open := range map[string]func() (net.Conn, error){
		"accept": p.listener.Accept, "accept of either kind": mixed.Accept,
		"dial": dialWith(nil), "dial in turn": dialWith(&rdmanet.Fallback{}), "dial in a race": dialWith(&rdmanet.Fallback{Port: 1}),
	} {
		assert.ErrorContains(t, p.inCallback(t, func() error {
			_, err := open()
			return err
		}), inlineRefusal, name)
	}
}

func TestWhatACallbackWritesLeavesBeforeItReturns(t *testing.T) {
	// The loop gathers a callback's sends once there are more than a few, and code over net.Conn cannot ask it not to.
	const writes = 10
	p := newInlinePair(t)
	ln := listen(t, rdmanet.ListenConfig{})
	client, server := dial(t, rdmanet.Dialer{Loop: p.loop}, ln), accept(t, ln)
	upload(t, client, server, 1)
	require.NoError(t, readByte(server))
	require.NoError(t, server.SetReadDeadline(time.Now().Add(testenv.Timeout()/10)))
	require.NoError(t, p.inCallback(t, func() error {
		for range writes {
			must(client.Write([]byte("x")))
		}
		for server.Stats().BytesReceived < 1+writes {
			// This refuses to wait in an inline callback, but says when the deadline has passed.
			if err := readByte(server); errors.Is(err, os.ErrDeadlineExceeded) {
				return err
			}
			time.Sleep(time.Millisecond)
		}
		return nil
	}))
}
