package model

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file is calls whose caller gives up.

// attempt is a call that waits under a context.
type attempt uint8

const (
	tryRead attempt = iota
	tryWrite
	tryReadBatch
	tryWriteBatch
	tryFlush
	trySend
	attempts
)

// abandonment is an attempt, and the point at which it is given up.
type abandonment struct {
	attempt  attempt
	size     int
	memory   origin
	patience time.Duration
	// backlog is how many messages go first, to a peer that is paused. A hundred are more than
	// it has credits for, so the attempt never begins. Three hundred also leave it no room in the queue.
	backlog int
}

// giveUp makes the attempt. However it ends, its memory must come free while the peer's handler takes nothing.
func (e *end) giveUp(a abandonment) {
	c := e.readyToTransfer()
	if c == nil {
		return
	}
	// A raw connection hands all to the device, which does wait for a paused peer.
	if !e.pair.config.Raw && !e.peer.paused && a.backlog > 0 {
		e.peer.pause()
		defer e.peer.resume()
		for sent := 0; sent < a.backlog && e.send(keep, 100); {
			sent++
		}
	}
	if a.attempt == trySend {
		a.size = headerSize + a.size%(largestRaw-headerSize)
	}
	l, ok := e.lend(a.memory, a.size)
	if !ok {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), a.patience)
	defer cancel()
	err := e.try(ctx, a.attempt, l.Buffer)
	if !errors.Is(err, context.DeadlineExceeded) {
		e.excused(err, "a call that waits")
	}
	taken := a.attempt == trySend && err == nil
	switch {
	case a.memory == ordinary:
		e.w.guard(l.Bytes(), "a call that was given up")
	case l.region == nil:
		e.w.check(returned, l.Release() != taken, "%s: %+v gave %v, and left its buffer with the wrong owner", e.name, a, err)
	default:
		l.end()
		if !taken && !e.pair.config.Raw && e.pair.healthy() {
			e.w.await(returned, func() bool { return isDone(l.region) }, "%v: %+v gave %v, and still holds its region", e, a, err)
		}
	}
}

func (e *end) try(ctx context.Context, what attempt, b qpactor.Buffer) error {
	c, remote := e.conn.Load(), e.peer.scratch.Remote()
	switch what {
	case tryRead:
		return c.Read(ctx, b, remote, 0)
	case tryWrite:
		return c.Write(ctx, remote, 0, b)
	case tryReadBatch:
		return c.ReadBatch(ctx, blocks(b, remote, 50))
	case tryWriteBatch:
		return c.WriteBatch(ctx, blocks(b, remote, 50))
	case tryFlush:
		return c.Flush(ctx)
	default:
		// If a send that failed went anyway, its number comes twice.
		copy(b.Bytes(), message(keep, e.sent.Load(), b.Len()))
		err := c.SendPartsContext(ctx, b)
		if err == nil {
			e.sent.Add(1)
			e.longest = max(e.longest, b.Len())
		}
		return err
	}
}

func isDone(region *qpactor.Region) bool {
	select {
	case <-region.Done():
		return true
	default:
		return false
	}
}

func TestEachKindOfCallIsGivenUpAtEachPoint(t *testing.T) {
	w := start(t, unruly, faulty.Config{})
	p := w.dial(defaultConfig(), false)
	require.NoError(t, p.err)
	for what := range attempts {
		for _, backlog := range []int{0, 100, 300} {
			p.client.giveUp(abandonment{attempt: what, size: 300 << 10, memory: registered, patience: briefly, backlog: backlog})
			p.drain()
		}
	}
}
