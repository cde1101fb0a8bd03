package rpc

import (
	"context"
	"runtime"
	"runtime/metrics"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// answerWhenContextEnds is called when a handler has returned without answering. Another goroutine
// may still answer, so the library does so only once ctx, the handler's context, has ended.
func (c *Call) answerWhenContextEnds(ctx context.Context) {
	c.ctx.afterEnd(ctx, func() {
		// If ctx has no error yet, the watcher's timer has fired a moment before ctx's own.
		cause := context.DeadlineExceeded
		if ctx.Err() != nil {
			cause = whyEnded(ctx)
		}
		_ = c.ctx.end(cause) // An earlier cause stands.
		c.answerForHandler()
	})
}

// answerForHandler fails the call with the cause of its context's end, unless it has an answer.
func (c *Call) answerForHandler() {
	// The user may yet answer, and read Body to do so. That late answer drops this hold.
	c.holdBody()
	if !c.answeredBy.CompareAndSwap(byNobody, byLibrary) {
		c.releaseBody()
		return
	}
	cause := c.ctx.end(errCallAnswered)
	f := failureOf(cause)
	_ = c.sendAfterTransfers(&f, replyParts{}, cause) // It would only return cause again.
	if c.bulkBytes > 0 {
		// Only the garbage collector can tell that no late answer will come. A smaller request
		// needs no cleanup, because its bytes are on the Go heap.
		runtime.AddCleanup(c, func(body qpactor.Buffer) { body.Release() }, c.retained)
		paceCollector(c.bulkBytes)
	}
}

// minUncollected is how many bytes of requests wait for a cleanup before a collection is forced.
const minUncollected = 64 << 20

// uncollected counts those bytes since the last forced collection.
var uncollected atomic.Int64

// paceCollector records that size more bytes wait for a cleanup. They lie outside the Go heap, so
// the garbage collector does not count them. paceCollector therefore forces a collection whenever
// they exceed both minUncollected and the live heap, which is about as often as the collector would
// run if it counted them.
func paceCollector(size int) {
	total := uncollected.Add(int64(size))
	if total < minUncollected {
		return
	}
	liveHeap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(liveHeap)
	if uint64(total) < liveHeap[0].Value.Uint64() {
		return
	}
	if uncollected.CompareAndSwap(total, 0) {
		runtime.GC()
	}
}
