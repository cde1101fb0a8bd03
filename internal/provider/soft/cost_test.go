//go:build linux

package soft

import (
	"fmt"
	"io"
	"net"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// reactor waits for receives as the library's does: parked in Go's poller, on an epoll set that holds the channel.
type reactor struct {
	*end
	epoll *sys.Epoll
	// spins is how many empty polls come before arming.
	spins   int
	results [32]provider.Completion
}

func newReactor(e *end) *reactor {
	r := &reactor{end: e, epoll: own(sys.NewEpoll())(e.t)}
	require.NoError(e.t, r.epoll.Add(e.channel.FD(), sys.Readable, 0))
	return r
}

// await returns after a receive, and false if a request failed.
func (r *reactor) await() bool {
	for armed, spins := false, r.spins; ; {
		n, err := r.cq.Poll(r.results[:])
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
		if spins--; spins >= 0 {
			continue
		}
		if armed = !armed; armed {
			err = r.cq.Arm()
		} else if _, err = r.epoll.Wait(); err == nil {
			for more := true; more; {
				_, more, err = r.channel.Next()
			}
		}
		if err != nil {
			return false
		}
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	for _, crc := range []string{"0", "1"} {
		t.Setenv(crcVariable, crc)
		a, b := pair(t)
		c, d := udEnd(t, a.dev, "127.0.0.1"), udEnd(t, a.dev, "127.0.0.1")
		ra, rb, rc, rd, datagram := newReactor(a), newReactor(b), newReactor(c), newReactor(d), c.sender(d.byHand())
		remote := provider.SendWR{RemoteAddr: b.addr(0), RemoteKey: b.mr.RKey()}
		assert.Zero(t, testing.AllocsPerRun(200, func() {
			for _, remote.Opcode = range [...]provider.Opcode{provider.OpWrite, provider.OpRead, provider.OpFetchAdd} {
				a.post(remote, a.sge(0, 8))
			}
			b.receive(0, 8192)
			a.send(0, 8192)
			ok := rb.await()
			a.receive(0, 64)
			b.batch.Inline = append(b.batch.Inline, "inline"...)
			b.batch.Sends = append(b.batch.Sends, provider.SendWR{Opcode: provider.OpSendImmediate, Flags: provider.SendInline | provider.SendSignaled, Count: 6})
			ok = ok && b.submit(provider.List{QP: b.qp, Count: 1}) == nil && ra.await()
			d.receive(0, 200)
			datagram(64)
			if n, _ := c.cq.Poll(rc.results[:]); !ok || n != 1 || !rd.await() {
				t.Fatal("a request failed")
			}
		}))
	}
}

func TestIdleConnectionsAreCheap(t *testing.T) {
	d := testDevice(t)
	client, server := newEnd(t, d), newEnd(t, d)
	addr := server.listen(provider.SpaceTCP, "127.0.0.1:0")
	open := func() {
		client.dial(addr, generous())
		server.accept(generous())
		client.event(provider.EventEstablished)
		client.send(0, 100_000)
		server.receive(0, 100_000)
		client.success()
		server.success()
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
	client, server := pair(b)
	asker, echo, done := newReactor(client), newReactor(server), make(chan struct{})
	asker.spins, echo.spins = spins, spins
	go func() {
		defer close(done)
		for server.receive(0, size); echo.await(); server.receive(0, size) {
			server.send(0, size)
		}
	}()
	b.ReportAllocs()
	for b.Loop() {
		client.receive(0, size)
		if client.send(0, size); !asker.await() {
			b.Fatal("a request failed")
		}
	}
	require.NoError(b, client.id.Disconnect())
	<-done
}

func tcpPingPong(b *testing.B, size int) {
	listener := own(net.Listen("tcp", "127.0.0.1:0"))(b)
	client := own(net.Dial("tcp", listener.Addr().String()))(b)
	server := own(listener.Accept())(b)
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
