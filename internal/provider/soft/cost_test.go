//go:build linux

package soft_test

import (
	"fmt"
	"io"
	"net"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// reactor waits for receives as the library's does: parked in Go's poller, on an epoll set that holds the channel.
type reactor struct {
	*softtest.End
	epoll *sys.Epoll
	// spins is how many empty polls come before arming.
	spins   int
	results [32]provider.Completion
}

func newReactor(e *softtest.End) *reactor {
	r := &reactor{End: e, epoll: softtest.Own(sys.NewEpoll())(e.T)}
	require.NoError(e.T, r.epoll.Add(e.Channel.FD(), sys.Readable, 0))
	return r
}

// await returns after a receive, and false if a request failed.
func (r *reactor) await() bool {
	for armed, spins := false, r.spins; ; {
		n, err := r.CQ.Poll(r.results[:])
		received := false
		for _, c := range r.results[:n] {
			if c.Status != provider.StatusSuccess {
				return false
			}
			received = received || c.Opcode == provider.CompletedRecv
		}
		if received || err != nil {
			return received
		}
		spins--
		if spins >= 0 {
			continue
		}
		armed = !armed
		if armed {
			err = r.CQ.Arm()
		} else if _, err = r.epoll.Wait(); err == nil {
			for more := true; more; {
				_, more, err = r.Channel.Next()
			}
		}
		if err != nil {
			return false
		}
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	for _, crc := range []string{"0", "1"} {
		t.Setenv(softtest.CRCVariable, crc)
		a, b := softtest.Pair(t)
		c, d := softtest.NewUDEnd(t, a.Device, "127.0.0.1"), softtest.NewUDEnd(t, a.Device, "127.0.0.1")
		ra, rb, rc, rd, datagram := newReactor(a), newReactor(b), newReactor(c), newReactor(d), c.Sender(d.UDParam())
		remote := provider.SendWR{RemoteAddr: b.Addr(0), RemoteKey: b.MR.RKey()}
		assert.Zero(t, testing.AllocsPerRun(200, func() {
			for _, remote.Opcode = range [...]provider.Opcode{provider.OpWrite, provider.OpRead, provider.OpFetchAdd} {
				a.Post(remote, a.SGE(0, 8))
			}
			b.Receive(0, 8192)
			a.Send(0, 8192)
			ok := rb.await()
			a.Receive(0, 64)
			b.Batch.Inline = append(b.Batch.Inline, "inline"...)
			b.Batch.Sends = append(b.Batch.Sends, provider.SendWR{Opcode: provider.OpSendImmediate, Flags: provider.SendInline | provider.SendSignaled, Count: 6})
			ok = ok && b.Submit(provider.List{QP: b.QP, Count: 1}) == nil && ra.await()
			d.Receive(0, 200)
			datagram(64)
			if n, _ := c.CQ.Poll(rc.results[:]); !ok || n != 1 || !rd.await() {
				t.Fatal("a request failed")
			}
		}))
	}
}

func TestIdleConnectionsAreCheap(t *testing.T) {
	d := softtest.NewDevice(t)
	client, server := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
	addr := server.Listen(provider.SpaceTCP, "127.0.0.1:0")
	open := func() {
		client.Dial(addr, softtest.Generous())
		server.Accept(softtest.Generous())
		client.Event(provider.EventEstablished)
		client.Send(0, 100_000)
		server.Receive(0, 100_000)
		client.Success()
		server.Success()
	}
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	open()
	const pairs = 200
	before, goroutines := heap(), runtime.NumGoroutine()
	for range pairs {
		open()
	}
	each := (heap() - before) / (2 * pairs)
	t.Logf("%d bytes of heap for each end", each)
	assert.Less(t, each, int64(6<<10))
	assert.Less(t, runtime.NumGoroutine(), goroutines+10)
}

func BenchmarkPingPong(b *testing.B) {
	for _, size := range []int{64, 64 << 10} {
		b.Run(fmt.Sprintf("%d/soft", size), func(b *testing.B) { softPingPong(b, size, 0) })
		b.Run(fmt.Sprintf("%d/soft-spinning", size), func(b *testing.B) { softPingPong(b, size, 50) })
		b.Run(fmt.Sprintf("%d/net.Conn", size), func(b *testing.B) { tcpPingPong(b, size) })
	}
}

func softPingPong(b *testing.B, size, spins int) {
	client, server := softtest.Pair(b)
	asker, echo, done := newReactor(client), newReactor(server), make(chan struct{})
	asker.spins, echo.spins = spins, spins
	go func() {
		defer close(done)
		for server.Receive(0, size); echo.await(); server.Receive(0, size) {
			server.Send(0, size)
		}
	}()
	b.ReportAllocs()
	for b.Loop() {
		client.Receive(0, size)
		client.Send(0, size)
		if !asker.await() {
			b.Fatal("a request failed")
		}
	}
	require.NoError(b, client.ID.Disconnect())
	<-done
}

func tcpPingPong(b *testing.B, size int) {
	listener := softtest.Own(net.Listen("tcp", "127.0.0.1:0"))(b)
	client := softtest.Own(net.Dial("tcp", listener.Addr().String()))(b)
	server := softtest.Own(listener.Accept())(b)
	go func() {
		for message, err := make([]byte, size), error(nil); err == nil; {
			if _, err = io.ReadFull(server, message); err == nil {
				_, err = server.Write(message)
			}
		}
	}()
	message := make([]byte, size)
	for b.Loop() {
		_, err := client.Write(message)
		if err == nil {
			_, err = io.ReadFull(client, message)
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}
