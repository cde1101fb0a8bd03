package rdmanet_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func assertOpError(t *testing.T, err error, op string, kind error) {
	t.Helper()
	assert.ErrorIs(t, err, kind)
	var failure *net.OpError
	if assert.ErrorAs(t, err, &failure) {
		assert.Same(t, failure, err)
		assert.Equal(t, op+" rdma", failure.Op+" "+failure.Net)
	}
}

func readByte(c net.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

// stall starts a Write that is larger than all buffers, and waits until the reader's side holds it back.
func stall(t *testing.T, writer, reader *rdmanet.Conn) (result func() (int64, error)) {
	t.Helper()
	data, err := io.ReadAll(pattern(4 << 20))
	require.NoError(t, err)
	var n int
	wait := inBackground(func() (err error) { n, err = writer.Write(data); return err })
	testenv.Eventually(t, func() bool {
		from, to := writer.Stats(), reader.Stats()
		return from.Sending == qpactor.WaitCredits && from.QueuedBytes > 512<<10 && to.Receiving == qpactor.WaitResume
	})
	return func() (int64, error) { err := wait(); return int64(n), err }
}

func TestBothEndsAgreeOnTheAddresses(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{})
	client, server := dial(t, rdmanet.Dialer{}, ln), accept(t, ln)
	assert.Equal(t, ln.Addr(), client.RemoteAddr())
	assert.Equal(t, ln.Addr(), server.LocalAddr())
	assert.Equal(t, client.LocalAddr(), server.RemoteAddr())
	assert.Equal(t, testenv.Host(), client.LocalAddr().(*net.TCPAddr).AddrPort().Addr())
}

func TestWritesOfAnySizeFormOneStream(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{})
	const size = 1 << 20
	wrote := inBackground(func() error {
		source, sizes := pattern(size), []int{1, 0, 64, 65, 3000, 3000, 4095, 4096, 7, 8191, 8192, 8193, 513, 32768, 32769, 70000}
		for i := 0; ; i++ {
			piece := make([]byte, sizes[i%len(sizes)])
			n, end := io.ReadFull(source, piece)
			if _, err := client.Write(piece[:n]); err != nil || end != nil {
				return errors.Join(err, client.Close())
			}
		}
	})
	assert.NoError(t, readPattern(server, size))
	assert.NoError(t, wrote())
}

func TestReadsThatDeadlinesCutOffLoseNoByteAndLeaveTheirBuffersAlone(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{})
	size := int64(testenv.Scale(8<<20, 1<<20))
	want := must(io.ReadAll(pattern(size)))
	wrote := inBackground(func() error {
		pieces := net.Buffers(slices.Collect(slices.Chunk(want, 5000)))
		_, err := pieces.WriteTo(client)
		return err
	})

	var got []byte
	sizes := []int{1, 100, 8 << 10, 30000, 100000}
	for i := 0; len(got) < len(want); i++ {
		buffer := make([]byte, sizes[i%len(sizes)])
		require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Duration(i%97)*time.Microsecond)))
		n, err := server.Read(buffer)
		if err != nil {
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		}
		got = append(got, buffer[:n]...)
		// The race detector objects to this if bytes can still arrive in the buffer.
		clear(buffer)
	}
	assert.True(t, bytes.Equal(want, got))
	assert.NoError(t, wrote())
}

func TestCloseWriteEndsOneDirection(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{})
	_, err := io.Copy(client, pattern(1000))
	require.NoError(t, err)
	require.NoError(t, client.CloseWrite())
	_, err = client.Write([]byte("late"))
	assertOpError(t, err, "write", syscall.EPIPE)

	require.NoError(t, readPattern(server, 1000))
	_, err = io.Copy(server, pattern(100000))
	require.NoError(t, err)
	require.NoError(t, server.Close())
	assert.NoError(t, readPattern(client, 100000))
}

func TestAReaderThatRestsHoldsTheWriterBackInBoundedMemory(t *testing.T) {
	for name, reader := range map[string]struct {
		recvSize int
		holds    int64
	}{"receives of 8 KiB": {8 << 10, 2 << 20}, "the default receives": {0, 2<<20 + 512<<10}} {
		t.Run(name, func(t *testing.T) {
			ln := listen(t, rdmanet.ListenConfig{Config: qpactor.Config{RecvSize: reader.recvSize}})
			client, server := dial(t, rdmanet.Dialer{}, ln), accept(t, ln)
			result := stall(t, client, server)
			require.NoError(t, client.SetWriteDeadline(time.Now()))
			accepted, err := result()
			assertOpError(t, err, "write", os.ErrDeadlineExceeded)
			assert.Less(t, accepted, reader.holds)

			// The count is exact, so the stream can go on from there.
			require.NoError(t, client.SetWriteDeadline(time.Time{}))
			read := inBackground(func() error { return readPattern(server, reader.holds) })
			rest := pattern(reader.holds)
			_, err = io.CopyN(io.Discard, rest, accepted)
			require.NoError(t, err)
			_, err = io.Copy(client, rest)
			assert.NoError(t, errors.Join(err, client.Close(), read()))
		})
	}
}

func TestCloseWakesBlockedCallsAndAPausedPeerStillGetsEverything(t *testing.T) {
	testenv.CheckLeaks(t)
	client, server := pair(t, rdmanet.Dialer{Linger: 50 * time.Millisecond})
	read := inBackground(func() error { return readByte(client) })
	result := stall(t, client, server)

	assertOpError(t, client.Close(), "close", rdmanet.ErrUndelivered)
	assertOpError(t, read(), "read", net.ErrClosed)
	accepted, err := result()
	assertOpError(t, err, "write", net.ErrClosed)
	assert.NoError(t, readPattern(server, accepted))
}

func TestCloseWakesBlockedCallsBeforeItHasFinishedWaiting(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{Linger: time.Hour})
	result := stall(t, client, server)
	closed := inBackground(client.Close)
	accepted, err := result()
	assertOpError(t, err, "write", net.ErrClosed)
	assert.NoError(t, readPattern(server, accepted))
	assert.NoError(t, closed())
}

func TestAClosedConnRefusesEverything(t *testing.T) {
	client, _ := pair(t, rdmanet.Dialer{})
	require.NoError(t, client.SetDeadline(time.Now()))
	require.NoError(t, client.Close())
	_, err := client.Write(nil)
	assertOpError(t, err, "write", net.ErrClosed)
	assertOpError(t, readByte(client), "read", net.ErrClosed)
	assertOpError(t, client.SetDeadline(time.Time{}), "set", net.ErrClosed)
	assertOpError(t, client.CloseWrite(), "close", net.ErrClosed)
	assertOpError(t, client.Close(), "close", net.ErrClosed)
}

func TestWritingToAPeerThatClosedIsABrokenPipe(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{})
	require.NoError(t, server.Close())
	require.Equal(t, io.EOF, readByte(client))
	_, err := client.Write([]byte("x"))
	assertOpError(t, err, "write", syscall.EPIPE)
	assert.NotErrorIs(t, err, net.ErrClosed)
	assert.NoError(t, client.Close())
}

func TestAProgramMayExitRightAfterClose(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{})
	child := testenv.Start(t, "write, close and exit", ln.Addr().String())
	assert.NoError(t, readPattern(accept(t, ln), farewellSize))
	assert.Zero(t, child.Wait())
}

func TestAPausedPeerThatHasEverythingReadsItAfterTheWriterHasExited(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{})
	child := testenv.Start(t, "write a little, close and exit", ln.Addr().String())
	server := accept(t, ln)
	require.Zero(t, child.Wait())
	testenv.Eventually(t, func() bool { return server.Stats().Receiving == qpactor.WaitResume })
	assert.NoError(t, readPattern(server, pausingSize))
}

func TestCloseReportsWhatAFailureKeptItFromSending(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{Config: qpactor.Config{RecvSize: 8 << 10}})
	client := dial(t, rdmanet.Dialer{Linger: time.Hour}, ln)
	_, err := io.Copy(client, pattern(900<<10))
	require.NoError(t, err)
	testenv.Eventually(t, func() bool {
		stats := client.Stats()
		return stats.Sending == qpactor.WaitCredits && stats.InFlight == 0 && stats.BytesSent > 400<<10
	})
	require.NoError(t, ln.Close())
	err = client.Close()
	assertOpError(t, err, "close", rdmanet.ErrUndelivered)
	assert.ErrorIs(t, err, qpactor.ErrReset)
}

func TestACrashIsNotEOF(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{})
	child := testenv.Start(t, "write and hang", ln.Addr().String())
	server := accept(t, ln)
	testenv.Eventually(t, func() bool { return server.Stats().BytesReceived == 100 })
	require.NoError(t, child.Process.Kill())

	data, err := io.ReadAll(server)
	assert.Len(t, data, 100)
	assertOpError(t, err, "read", syscall.ECONNRESET)
	assert.ErrorIs(t, err, qpactor.ErrReset)
	_, err = server.Write([]byte("x"))
	assertOpError(t, err, "write", qpactor.ErrReset)
}

func TestAFrozenPeerIsNotADeadlineToRetry(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{Config: qpactor.Config{PeerTimeout: time.Duration(testenv.Scale(500, 2000)) * time.Millisecond}})
	child := testenv.Start(t, "write and hang", ln.Addr().String())
	server := accept(t, ln)
	require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
	_, err := io.ReadAll(server)
	assertOpError(t, err, "read", qpactor.ErrPeerDead)
	assert.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.False(t, os.IsTimeout(err))
}

func TestAnIdleTimeoutIsNotEOF(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{Config: qpactor.Config{IdleTimeout: 100 * time.Millisecond}})
	assertOpError(t, readByte(client), "read", qpactor.ErrIdle)
	assert.ErrorIs(t, readByte(server), io.EOF)
}

func TestShuttingDownTheLoopIsNotEOF(t *testing.T) {
	l := rig.NewTidyLoop(t, loop.Config{})
	client, _ := pair(t, rdmanet.Dialer{Loop: l})
	l.BeginShutdown(context.Background())
	assertOpError(t, readByte(client), "read", loop.ErrClosed)
}

func TestConcurrentWritesDoNotInterleave(t *testing.T) {
	const writers, rounds, size = 4, 4, 100000
	client, server := pair(t, rdmanet.Dialer{Config: qpactor.Config{HighWater: 16 << 10}})
	var writing sync.WaitGroup
	defer writing.Wait()
	for w := range byte(writers) {
		writing.Go(func() {
			for range rounds {
				_, err := client.Write(bytes.Repeat([]byte{w}, size))
				assert.NoError(t, err)
			}
		})
	}
	record := make([]byte, size)
	for range writers * rounds {
		_, err := io.ReadFull(server, record)
		require.NoError(t, err)
		assert.Equal(t, size, bytes.Count(record, record[:1]))
	}
}

func TestBlockedReadsAndUnreadBytesHoldNoWorker(t *testing.T) {
	l := rig.NewTidyLoop(t, loop.Config{Workers: 1})
	dialer, ln := rdmanet.Dialer{Loop: l}, listen(t, rdmanet.ListenConfig{Loop: l})
	waiting, late := dial(t, dialer, ln), accept(t, ln)
	read := inBackground(func() error { return readByte(waiting) })
	writer, resting := dial(t, dialer, ln), accept(t, ln)
	result := stall(t, writer, resting)

	client, server := dial(t, dialer, ln), accept(t, ln)
	_, err := client.Write([]byte("x"))
	assert.NoError(t, errors.Join(err, readByte(server)))

	assert.NoError(t, errors.Join(late.Close(), resting.Close()))
	assert.Equal(t, io.EOF, read())
	_, err = result()
	if err != nil {
		assertOpError(t, err, "write", syscall.EPIPE)
	}
}

func TestCloseGivesBackTheBuffersOfUnreadBytes(t *testing.T) {
	l := rig.NewTidyLoop(t, loop.Config{})
	ln := listen(t, rdmanet.ListenConfig{Loop: l, Config: qpactor.Config{SharedRecvDepth: -1}})
	client, server := dial(t, rdmanet.Dialer{}, ln), accept(t, ln)
	result := stall(t, client, server)
	require.NoError(t, client.SetWriteDeadline(time.Now()))
	_, _ = result()
	require.NotZero(t, l.Stats().BuffersInUse)
	require.NoError(t, server.Close())
	testenv.Eventually(t, func() bool { return l.Stats().BuffersInUse == 0 })
}
