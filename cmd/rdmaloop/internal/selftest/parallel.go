package selftest

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// inParallel calls call with each number below count, a few dozen at a time. It starts no more
// calls once one has failed or ctx has ended, and then returns the cause.
func inParallel(ctx context.Context, count int, call func(i int) error) error {
	const width = 32
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil) // This only frees the context, after the result has been decided.
	var succeeded atomic.Int64
	var workers sync.WaitGroup
	for first := range width {
		workers.Go(func() {
			for i := first; i < count && ctx.Err() == nil; i += width {
				if err := call(i); err != nil {
					fail(fmt.Errorf("number %d of %d: %w", i+1, count, err))
					return
				}
				succeeded.Add(1)
			}
		})
	}
	workers.Wait()
	if int(succeeded.Load()) < count {
		return context.Cause(ctx)
	}
	return nil
}
