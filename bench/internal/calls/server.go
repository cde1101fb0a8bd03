package calls

import (
	"context"
	"math"
	"net"
	"runtime"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/echo"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const (
	opEcho rpc.Method = 1 + iota
	opEchoInline
	// opFetch fills the offer or, without one, replies with a whole block.
	opFetch
)

const (
	fetchSize = 1 << 20
	blockSize = 16 << 20
	// filling is each byte of the server's block.
	filling = 0xA5
	// settledAfter is how many echoes a server takes before it counts its allocations.
	settledAfter = 100
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		child.Exit(err)
	}
}

func (j job) newLoop() *loop.Loop { return must(echo.Mode{Polling: j.Polling}.NewLoop(j.Provider)) }

func mapRegion(l *loop.Loop, size int, rights qpactor.Rights) ([]byte, *qpactor.Region) {
	mem := must(syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	for i := range mem {
		mem[i] = filling
	}
	return mem, must(qpactor.Register(mem, rights, l))
}

func allocations() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

// perCall rounds to a tenth, which hides what the runtime and the start of a turn allocate.
func perCall(allocs, calls uint64) float64 {
	return math.Round(10*float64(allocs)/float64(max(calls, 1))) / 10
}

func serve(j job, parent child.Pipe) error {
	var echoes, before atomic.Uint64
	count := func() {
		if echoes.Add(1) == settledAfter {
			before.Store(allocations())
		}
	}
	stopProfile := must(j.StartProfile("-server"))
	check(parent.Write(j.listen(net.JoinHostPort(j.Host, "0"), count)))
	if parent.Read(new(bool)) != nil {
		return nil // the client has failed, and says why
	}
	allocs := perCall(allocations()-before.Load(), echoes.Load()-settledAfter)
	check(stopProfile())
	return parent.Write(allocs)
}

func (j job) listen(address string, count func()) string {
	if j.Load == grpcEcho {
		return listenGRPC(address)
	}
	l := j.newLoop()
	var block *qpactor.Region
	if j.Load != bareEcho && j.Load != callEcho && j.Load != inlineEcho {
		_, block = mapRegion(l, blockSize, qpactor.AllowRead)
	}
	switch j.Load {
	case bareEcho:
		return must(qpactor.Listen(l, address, qpactor.Config{}, qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			count()
			check(c.Send(m.Data))
		}})).Addr().String()
	case bareRead:
		return must(qpactor.Listen(l, address, qpactor.Config{}, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
			must(r.Accept(must(must(block.RemoteOn(r.Memory())).MarshalBinary())))
		}})).Addr().String()
	}

	// A failed answer means that the client has ended its turn. Otherwise the client reports it.
	server := must(rpc.NewServer(rpc.ServerConfig{}))
	answer := func(_ context.Context, call *rpc.Call) {
		count()
		_ = call.Reply(call.Body)
	}
	server.Handle(opEcho, answer)
	server.HandleInline(opEchoInline, answer)
	server.Handle(opFetch, func(_ context.Context, call *rpc.Call) {
		if call.Offered() == 0 {
			_ = call.ReplyParts([]qpactor.Buffer{block.Buffer(0, blockSize)}, nil)
		} else if err := call.WriteOffer(0, block.Buffer(0, call.Offered())); err != nil {
			_ = call.Fail(err)
		} else {
			_ = call.Reply(nil)
		}
	})
	return must(server.Listen(l, address)).Addr().String()
}
