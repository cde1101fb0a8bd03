package main

import (
	"context"
	"fmt"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "blobstore", Main: main}) }

func TestItRunsBothSides(t *testing.T) {
	for _, size := range []string{"4096", "16385"} {
		both := testenv.Start(t, "blobstore", "-size", size, "-for", "50ms")
		assert.Zero(t, both.Wait())
		assert.Contains(t, both.Output(), "MB/s; 0 calls cut short, 0 lost")
	}
}

func briefly(blockSize int) options { return options{blockSize: blockSize, duration: time.Millisecond} }

func TestAClientThatEndsUnconnectedFails(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(testenv.Scale(500, 3000))*time.Millisecond)
	defer cancel()
	assert.ErrorContains(t, check(ctx, l, testenv.ClosedAddr(t).String(), briefly(minBlockSize)), "while waiting for a")
}

func TestBadUsageExitsWith2(t *testing.T) {
	assert.Equal(t, 2, testenv.Start(t, "blobstore", "-size", "4095").Wait())
	assert.Equal(t, 2, testenv.Start(t, "blobstore", "-rails", "17").Wait())
}

func TestAServerStopsCleanlyOnASignal(t *testing.T) {
	server := testenv.Start(t, "blobstore", "-listen", testenv.ListenAddr(), "-capacity", "1048576")
	assert.NoError(t, check(testenv.Context(t), rig.NewLoop(t, loop.Config{}), server.WaitFor("listening on"), briefly(20000)))
	require.NoError(t, server.Process.Signal(syscall.SIGTERM))
	assert.Zero(t, server.Wait())
}

// serveStore calls before ahead of each request.
func serveStore(t *testing.T, l *loop.Loop, capacity int, before func(*store, *rpc.Call)) (*store, string) {
	memory, err := mapMemory(l, capacity)
	require.NoError(t, err)
	s := newStore(memory)
	server, err := rpc.NewServer(rpc.ServerConfig{Hook: func(ctx context.Context, call *rpc.Call) (context.Context, func(error)) {
		before(s, call)
		return ctx, nil
	}})
	require.NoError(t, err)
	handleCalls(server, s)
	ln, err := server.Listen(l, testenv.ListenAddr())
	require.NoError(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), testenv.Timeout())
		defer cancel()
		require.NoError(t, server.Shutdown(ctx))
		assert.NoError(t, memory.Close())
	})
	return s, ln.Addr().String()
}

func TestOneWrongByteFailsTheClient(t *testing.T) {
	for _, size := range []int{minBlockSize, 100000} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			l := rig.NewLoop(t, loop.Config{})
			var gets atomic.Int32
			_, address := serveStore(t, l, 1<<20, func(s *store, call *rpc.Call) {
				if call.Method == opGet && gets.Add(1) == 2 {
					s.mu.Lock()
					defer s.mu.Unlock()
					s.memory.at(s.index[keyAt(call.Body[3*keySize:])].extent)[size-1]++
				}
			})
			assert.ErrorIs(t, check(testenv.Context(t), l, address, briefly(size)), errWrong)
		})
	}
}

func TestAFullStoreSaysSo(t *testing.T) {
	l := rig.NewLoop(t, loop.Config{})
	_, address := serveStore(t, l, 3*minBlockSize, func(*store, *rpc.Call) {})
	assert.ErrorIs(t, check(testenv.Context(t), l, address, briefly(minBlockSize)), errFull)
}

func TestSpaceIsFreeOnlyOnceNobodyHoldsItsBlock(t *testing.T) {
	s := newStore(&memory{bytes: make([]byte, 30)})
	first, second, third := s.allocate(10), s.allocate(10), s.allocate(10)
	s.replace(1, second)
	held, err := s.hold([]key{1})
	require.NoError(t, err)
	s.release(first, third)
	s.replace(1, &block{})
	assert.Nil(t, s.allocate(11))
	s.release(held...)
	assert.Equal(t, []extent{{0, 30}}, s.free)
}
