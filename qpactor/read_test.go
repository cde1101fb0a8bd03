package qpactor_test

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// sinks takes an iWARP stream, and gives the destination that each Read Request in it names.
type sinks chan qpactor.Remote

func (s sinks) Write(stream []byte) (int, error) {
	// A Read Request has 46 bytes, is untagged and last, and has opcode 1. Its sink follows the 20 bytes of its headers.
	if _, request, found := bytes.Cut(stream, []byte{0, 46, 0x41, 0x41}); found && len(request) >= 28 {
		s <- qpactor.Remote{Key: binary.BigEndian.Uint32(request[16:]), Addr: binary.BigEndian.Uint64(request[20:]), Length: 4096, Rights: qpactor.AllowWrite}
	}
	return len(stream), nil
}

// overhear relays one connection to target, and copies what target sends to listener. It returns the address to dial.
func overhear(t *testing.T, target string, listener io.Writer) string {
	t.Helper()
	ln, err := net.Listen("tcp", testenv.ListenAddr())
	require.NoError(t, err)
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	running.Go(func() {
		near, err := ln.Accept()
		assert.NoError(t, ln.Close())
		if !assert.NoError(t, err) {
			return
		}
		defer near.Close()
		far, err := net.Dial("tcp", target)
		if !assert.NoError(t, err) {
			return
		}
		running.Go(func() {
			defer far.Close()
			_, _ = io.Copy(far, near)
		})
		_, _ = io.Copy(io.MultiWriter(listener, near), far)
	})
	return ln.Addr().String()
}

func TestAPeerThatWasReadFromCannotWriteWhereTheReadLanded(t *testing.T) {
	if !testenv.CanRelay(t) {
		t.Skip("only iWARP tells the peer where a READ lands")
	}
	opened, heard, ends := make(chan *qpactor.Conn, 1), make(sinks, 4), rig.NewRecorder()
	address := rig.Listen(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{OnOpen: func(c *qpactor.Conn) { opened <- c }})
	relay := overhear(t, address, heard)
	peer := rig.Dial(t, rig.NewLoop(t, loop.Config{Provider: verbs.Soft}), relay, qpactor.Config{}, ends.Handler())
	ctx, server := testenv.Context(t), testenv.Receive(t, opened)
	dst := rig.ReadBuffer(t, server, 4096)
	require.NoError(t, server.Read(ctx, dst, rig.Expose(t, peer.Memory(), 4096, qpactor.AllowRead).Remote(), 0))

	sink := testenv.Receive(t, heard)
	require.NoError(t, peer.Write(ctx, sink, 0, qpactor.Bytes([]byte("late"))))
	// A READ is answered only once the WRITE before it has been dealt with.
	err := peer.Read(ctx, qpactor.Bytes(make([]byte, 1)), rig.Expose(t, server.Memory(), 1, qpactor.AllowRead).Remote(), 0)
	assert.Equal(t, make([]byte, 4), dst.Bytes()[:4])
	require.Error(t, err)
	require.Error(t, testenv.Receive(t, ends.Closed))
}

func TestEmptyReadsAmongOthersSucceedAndChangeNothing(t *testing.T) {
	const size = 100_000
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{}, qpactor.Handler{}, qpactor.Handler{})
	ctx, want := testenv.Context(t), testenv.Pattern(1, size)
	far, dst := rig.Expose(t, server.Memory(), size, qpactor.AllowRead), rig.ReadBuffer(t, c, size)
	copy(far.Bytes(), want)
	none, err := far.Remote().Slice(size, 0)
	require.NoError(t, err)
	var batch []qpactor.Segment
	for range 4 {
		batch = append(batch,
			qpactor.Segment{Local: dst, Remote: far.Remote()},
			qpactor.Segment{Local: dst.Slice(1, 1), Remote: far.Remote()},
			qpactor.Segment{Local: qpactor.Bytes(nil), Remote: far.Remote(), Offset: size},
			qpactor.Segment{Local: dst.Slice(0, 0), Remote: none})
	}
	require.NoError(t, c.ReadBatch(ctx, batch))
	require.NoError(t, c.Read(ctx, dst.Slice(0, 0), none, 0))
	assert.True(t, bytes.Equal(want, dst.Bytes()))
}

func TestReadsOfSeveralPacketsPassThroughTheShallowestQueue(t *testing.T) {
	const block, blocks = 3000, 20
	config := qpactor.Config{Raw: true, SendDepth: 1}
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), config, qpactor.Handler{}, qpactor.Handler{})
	want := testenv.Pattern(1, block*blocks)
	far, dst := rig.Expose(t, server.Memory(), len(want), qpactor.AllowRead), rig.ReadBuffer(t, c, len(want))
	copy(far.Bytes(), want)
	results := make(chan error, blocks)
	for at := 0; at < len(want); at += block {
		require.NoError(t, c.ReadFunc(dst.Slice(at, at+block), far.Remote(), uint64(at), func(err error) { results <- err }))
	}
	for range blocks {
		require.NoError(t, testenv.Receive(t, results))
	}
	assert.True(t, bytes.Equal(want, dst.Bytes()))
}

func TestAPeerWhoseQPAllowsOnlyReadsCanBeReadFrom(t *testing.T) {
	if testenv.CanRelay(t) {
		t.Skip("an iWARP QP keeps the rights that it connected with")
	}
	const size = 5000
	c, server := rig.Connect(t, rig.NewLoop(t, loop.Config{}), qpactor.Config{Raw: true}, qpactor.Handler{}, qpactor.Handler{})
	require.NoError(t, server.QP().Modify(verbs.QPAttr{State: verbs.StateRTS, Access: verbs.AccessRemoteRead}, verbs.AttrState|verbs.AttrAccess))
	far := rig.Expose(t, server.Memory(), size, qpactor.AllowRead)
	copy(far.Bytes(), testenv.Pattern(1, size))
	for _, length := range []int{256, 257, 512, size} {
		got := make([]byte, length)
		require.NoError(t, c.Read(testenv.Context(t), qpactor.Bytes(got), far.Remote(), uint64(size-length)))
		assert.True(t, bytes.Equal(far.Bytes()[size-length:], got), "%d bytes", length)
	}
}
