package calls

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

const fetchers = 4

var errWrong = errors.New("wrong bytes came back")

// step is one call, with the check of its result.
type step func()

// echoing returns a step that sends size bytes, which differ each time, through exchange.
func echoing(size int, exchange func([]byte) []byte) step {
	body := make([]byte, size)
	return func() {
		binary.BigEndian.PutUint64(body, binary.BigEndian.Uint64(body)+1)
		if !bytes.Equal(body, exchange(body)) {
			check(errWrong)
		}
	}
}

// filled returns a step that has fill overwrite mem, whose two ends it checks.
func filled(mem []byte, fill func()) step {
	return func() {
		mem[0], mem[len(mem)-1] = 0, 0
		if fill(); mem[0] != filling || mem[len(mem)-1] != filling {
			check(errWrong)
		}
	}
}

func calling(client *rpc.Client, method rpc.Method, size int) step {
	return echoing(size, func(body []byte) []byte { return must(client.Call(context.Background(), method, body)) })
}

func fetching(l *loop.Loop, client *rpc.Client, size int) step {
	mem, region := mapRegion(l, size, qpactor.AllowWrite)
	request := rpc.Request{Method: opFetch, Offer: []qpactor.Buffer{region.Buffer(0, size)}}
	return filled(mem, func() { must(client.Do(context.Background(), request)) })
}

// steps returns a func that gives each timed caller its step, and the steps that run beside those.
func (j job) steps() (timed func() step, beside []step) {
	if j.Load == grpcEcho {
		return dialGRPC(j.Address), nil
	}
	l := j.newLoop()
	if j.Load == bareEcho || j.Load == bareRead {
		return func() step { return j.bare(l) }, nil
	}
	client := must(rpc.NewClient(l, rpc.ClientConfig{}, j.Address))
	switch j.Load {
	case callEcho:
		return func() step { return calling(client, opEcho, 64) }, nil
	case inlineEcho:
		return func() step { return calling(client, opEchoInline, 64) }, nil
	case fetch:
		return func() step { return fetching(l, client, fetchSize) }, nil
	}
	for range fetchers {
		if j.Load == besideRegions {
			beside = append(beside, fetching(l, client, blockSize))
			continue
		}
		beside = append(beside, func() {
			if reply := must(client.Call(context.Background(), opFetch, nil)); len(reply) != blockSize || reply[blockSize-1] != filling {
				check(errWrong)
			}
		})
	}
	small := client
	if j.Apart {
		small = must(rpc.NewClient(l, rpc.ClientConfig{}, j.Address))
	}
	return func() step { return calling(small, opEcho, 4096) }, beside
}

// bare works as a caller of rpc does: from an ordinary goroutine, which waits for the result.
func (j job) bare(l *loop.Loop) step {
	reply, arrived := make([]byte, 64), make(chan struct{}, 1)
	conn := must(qpactor.Dial(context.Background(), l, j.Address, qpactor.Config{}, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			copy(reply, m.Data)
			arrived <- struct{}{}
		},
		OnClose: func(_ *qpactor.Conn, err error) { check(errors.Join(errors.New("the connection ended"), err)) },
	}))
	if j.Load == bareEcho {
		return echoing(len(reply), func(body []byte) []byte {
			check(conn.Send(body))
			<-arrived
			return reply
		})
	}
	var remote qpactor.Remote
	check(remote.UnmarshalBinary(conn.PrivateData()))
	mem, region := mapRegion(l, fetchSize, qpactor.AllowWrite)
	return filled(mem, func() { check(conn.Read(context.Background(), region.Buffer(0, fetchSize), remote, 0)) })
}

func drive(j job, parent child.Pipe) error {
	newStep, beside := j.steps()
	var fetched atomic.Int64
	for _, s := range beside {
		s()
		go func() {
			for {
				s()
				fetched.Add(blockSize)
			}
		}()
	}
	var steps []step
	for range j.Callers {
		steps = append(steps, newStep())
	}
	for range settledAfter / len(steps) {
		steps[0]()
	}
	repeat(steps, j.WarmUp(), nil)

	var times []time.Duration
	var record func(time.Duration)
	if j.Callers == 1 {
		times = make([]time.Duration, 0, j.Length/(2*time.Microsecond))
		record = func(d time.Duration) { times = append(times, d) }
	}
	stopProfile := must(j.StartProfile("-client"))
	allocs, bulk, start := allocations(), fetched.Load(), time.Now()
	calls := repeat(steps, j.Length, record)
	seconds := time.Since(start).Seconds()
	allocs, bulk = allocations()-allocs, fetched.Load()-bulk
	check(stopProfile())

	sample := measure.Sample{meanTime: 1e6 * seconds / float64(calls)}
	if slices.Sort(times); len(times) > 0 {
		sample[medianTime] = 1e6 * times[len(times)/2].Seconds()
	}
	switch {
	case len(beside) > 0:
		sample[bulkRate] = float64(bulk) / 1e6 / seconds
	case j.Callers > 1:
		sample = measure.Sample{rate: float64(calls) / seconds}
	case j.Load == fetch || j.Load == bareRead:
		sample[bandwidth] = float64(calls) * fetchSize / 1e6 / seconds
	default:
		sample[clientAllocs] = perCall(allocs, calls)
	}
	return parent.Write(sample)
}

// repeat runs each step on a goroutine of its own, at least once and then for length, and returns the total of runs.
func repeat(steps []step, length time.Duration, record func(time.Duration)) uint64 {
	var total atomic.Uint64
	var over atomic.Bool
	var running sync.WaitGroup
	time.AfterFunc(length, func() { over.Store(true) })
	for _, s := range steps {
		running.Go(func() {
			runs := uint64(0)
			for ; runs == 0 || !over.Load(); runs++ {
				if record == nil {
					s()
					continue
				}
				start := time.Now()
				s()
				record(time.Since(start))
			}
			total.Add(runs)
		})
	}
	running.Wait()
	return total.Load()
}
