package rdmanet_test

import (
	"errors"
	"io"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

// upload has client write size bytes, and waits until all have reached server.
func upload(t *testing.T, client, server *rdmanet.Conn, size int64) {
	must(io.Copy(client, pattern(size)))
	testenv.Eventually(t, func() bool { return server.Stats().BytesReceived == uint64(size) })
}

func TestAPeerThatClosesWithBytesUnreadIsAResetAfterAllThatItWrote(t *testing.T) {
	for name, answer := range map[string]int64{"no answer": 0, "a short answer": 10, "an answer beyond every buffer": 3 << 20} {
		t.Run(name, func(t *testing.T) {
			client, server := pair(t, rdmanet.Dialer{})
			upload(t, client, server, 32<<10)
			require.NoError(t, client.CloseWrite())
			must(io.ReadFull(server, make([]byte, 10)))
			closed := inBackground(func() error {
				_, err := io.Copy(server, pattern(answer))
				return errors.Join(err, server.Close())
			})

			require.NoError(t, readPattern(io.LimitReader(client, answer), answer))
			err := readByte(client)
			assertOpError(t, err, "read", syscall.ECONNRESET)
			assert.ErrorIs(t, err, qpactor.ErrReset)
			assert.NoError(t, closed())
		})
	}
}

func TestAPeerThatClosesWithEverythingReadIsEOFThoughItNeverSawOurs(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{})
	upload(t, client, server, 32<<10)
	require.NoError(t, client.CloseWrite())
	must(io.ReadFull(server, make([]byte, 32<<10)))
	require.NoError(t, server.Close())
	assert.Equal(t, io.EOF, readByte(client))
}

func TestWritingToAPeerThatClosedWithBytesUnreadIsAResetAndABrokenPipe(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{})
	upload(t, client, server, 1)
	require.NoError(t, server.Close())
	require.ErrorIs(t, readByte(client), syscall.ECONNRESET)
	_, err := client.Write([]byte("x"))
	assertOpError(t, err, "write", syscall.EPIPE)
	assert.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestBothEndsMayCloseWithBytesUnread(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := pair(t, rdmanet.Dialer{})
	upload(t, client, server, 1)
	upload(t, server, client, 1)
	closed := inBackground(client.Close)
	assert.NoError(t, errors.Join(server.Close(), closed()))
}

func TestAProgramMayExitRightAfterACloseWithBytesUnread(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{})
	child := testenv.Start(t, "write, close with a byte unread and exit", ln.Addr().String())
	server := accept(t, ln)
	must(server.Write([]byte("x")))
	assert.NoError(t, readPattern(io.LimitReader(server, farewellSize), farewellSize))
	assert.ErrorIs(t, readByte(server), syscall.ECONNRESET)
	assert.Zero(t, child.Wait())
}

func TestAConnThatIsDroppedIsClosedAndLetsGoOfItsLoop(t *testing.T) {
	testenv.CheckLeaks(t)
	ln := listen(t, rdmanet.ListenConfig{})
	must(rdmanet.Dial("tcp", ln.Addr().String()))
	server := accept(t, ln)
	client := dial(t, rdmanet.Dialer{}, ln)
	must(ln.Accept())
	// A Read that waits keeps its connection, though nothing else refers to that.
	waiting := must(rdmanet.Dial("tcp", ln.Addr().String()))
	read, writer := inBackground(func() error { return readByte(waiting) }), accept(t, ln)

	for _, peer := range []*rdmanet.Conn{server, client} {
		testenv.Eventually(t, func() bool {
			runtime.GC()
			return peer.Stats().EndConfirmed
		})
		assert.Equal(t, io.EOF, readByte(peer))
	}
	must(writer.Write([]byte("x")))
	assert.NoError(t, read())
}
