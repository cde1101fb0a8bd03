//go:build linux

package soft_test

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

const (
	bulkSize = 1 << 20
	runFrame = 8 << 10
)

// reportCosts adds the process's CPU time and sleeps, which say more than the clock on a busy machine.
func reportCosts(b *testing.B) (report func()) {
	usage := func() (time.Duration, int64) {
		var u unix.Rusage
		require.NoError(b, unix.Getrusage(unix.RUSAGE_SELF, &u))
		return time.Duration(u.Utime.Nano() + u.Stime.Nano()), u.Nvcsw
	}
	b.SetBytes(bulkSize)
	cpuBefore, sleepsBefore := usage()
	return func() {
		cpu, sleeps := usage()
		b.ReportMetric(float64((cpu-cpuBefore).Microseconds())/float64(b.N), "cpu-µs/op")
		b.ReportMetric(float64(sleeps-sleepsBefore)/float64(b.N), "sleeps/op")
	}
}

// BenchmarkBulk moves 1 MiB at a time, with two in flight.
func BenchmarkBulk(b *testing.B) {
	b.Run("WRITE", func(b *testing.B) { softBulk(b, provider.OpWrite, bulkSize) })
	b.Run("READ", func(b *testing.B) { softBulk(b, provider.OpRead, bulkSize) })
	b.Run("SENDs", func(b *testing.B) { softBulk(b, provider.OpSend, runFrame) })
	b.Run("net.Conn", tcpBulk)
}

// next returns the next completions, and none after a failure.
func (r *reactor) next() []provider.Completion {
	for armed := false; ; {
		n, err := r.CQ.Poll(r.results[:])
		if n > 0 && r.results[n-1].Status == provider.StatusSuccess {
			return r.results[:n]
		}
		if n > 0 || err != nil {
			return nil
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
			return nil
		}
	}
}

func softBulk(b *testing.B, op provider.Opcode, piece int) {
	client, server := softtest.Pair(b)
	softtest.FillPattern(client.Mem[:2*bulkSize])
	softtest.FillPattern(server.Mem[:2*bulkSize])
	active, passive, done := newReactor(client), newReactor(server), make(chan struct{})
	for offset := 0; offset < 2*bulkSize; offset += runFrame {
		server.Receive(offset, runFrame)
	}
	go func() {
		defer close(done)
		for received := passive.next(); received != nil; received = passive.next() {
			for _, c := range received {
				server.Receive(int(c.ID), runFrame)
			}
		}
	}()
	start := func(offset int) {
		for at := offset; at < offset+bulkSize; at += piece {
			wr := provider.SendWR{ID: uint64(offset), Opcode: op, RemoteAddr: server.Addr(at), RemoteKey: server.MR.RKey()}
			wr.First, wr.Count = uint32(len(client.Batch.SGEs)), 1
			client.Batch.Sends, client.Batch.SGEs = append(client.Batch.Sends, wr), append(client.Batch.SGEs, client.SGE(at, piece))
		}
		client.Batch.Sends[len(client.Batch.Sends)-1].Flags = provider.SendSignaled
		if err := client.Submit(provider.List{QP: client.QP, Count: int32(len(client.Batch.Sends))}); err != nil {
			b.Fatal(err)
		}
	}
	start(0)
	start(bulkSize)
	defer reportCosts(b)()
	var completed []provider.Completion
	for b.Loop() {
		if len(completed) == 0 {
			completed = active.next()
		}
		start(int(completed[0].ID))
		completed = completed[1:]
	}
	require.NoError(b, server.ID.Disconnect())
	<-done
}

func tcpBulk(b *testing.B) {
	listener := softtest.Own(net.Listen("tcp", "127.0.0.1:0"))(b)
	client := softtest.Own(net.Dial("tcp", listener.Addr().String()))(b)
	server := softtest.Own(listener.Accept())(b)
	from, to := make([]byte, 2*bulkSize), make([]byte, 2*bulkSize)
	softtest.FillPattern(from)
	go func() {
		for offset, err := 0, error(nil); err == nil; offset ^= bulkSize {
			_, err = io.ReadFull(server, to[offset:][:bulkSize])
		}
	}()
	defer reportCosts(b)()
	for offset := 0; b.Loop(); offset ^= bulkSize {
		if _, err := client.Write(from[offset:][:bulkSize]); err != nil {
			b.Fatal(err)
		}
	}
}
