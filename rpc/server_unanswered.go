package rpc

import (
	"context"
	"runtime"
	"runtime/metrics"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// answerOnceEnded is for a call whose handler has returned without answering. Another
// goroutine may yet answer, so the library does only when ctx, the handler's context, has ended.
func (c *Call) answerOnceEnded(ctx context.Context) {
	c.ctx.afterEnd(ctx, func() {
		// The timer of the deadline can be a moment ahead of ctx's own.
		cause := context.DeadlineExceeded
		if ctx.Err() != nil {
			cause = whyEnded(ctx)
		}
		_ = c.ctx.end(cause) // An earlier cause stands.
		c.answerForHandler()
	})
}

func (c *Call) answerForHandler() {
	// This loan is for an answer that comes after all.
	c.bodyLoans.Add(1)
	if !c.answerer.CompareAndSwap(nobody, library) {
		c.dropBody()
		return
	}
	cause := c.ctx.end(errCallAnswered)
	failure := failureOf(cause)
	_ = c.concludeInTurn(&failure, gathered{}, cause) // It gives cause again.
	if c.weight > 0 {
		// Only the collector can tell that none will come. A smaller request's bytes are on its heap anyway.
		runtime.AddCleanup(c, func(body qpactor.Buffer) { body.Release() }, c.kept)
		paceCollector(c.weight)
	}
}

// leastUncollected is how many bytes of requests are left to the collector before it is asked to run.
const leastUncollected = 64 << 20

// uncollected counts those bytes since it was last asked.
var uncollected atomic.Int64

// paceCollector runs the collector as often as it would run by itself if it could see these bytes, which lie outside its heap.
func paceCollector(size int) {
	total := uncollected.Add(int64(size))
	if total < leastUncollected {
		return
	}
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(live)
	if uint64(total) >= live[0].Value.Uint64() && uncollected.CompareAndSwap(total, 0) {
		runtime.GC()
	}
}
