package model

import (
	"bytes"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// scratchSize is the longest transfer. Natively it is more than a connection has in flight at once.
func scratchSize() int { return testenv.Scale(2500, 600) << 10 }

var longNoise = sync.OnceValue(func() []byte { return testenv.Pattern(1, scratchSize()+256) })

// exposeScratch reports whether the end has a region for its peer's long transfers.
func (e *end) exposeScratch() bool {
	if c := e.opened(); e.scratch == nil && c != nil && e.opens.Load() > 0 {
		region, err := c.Memory().Expose(scratchSize(), qpactor.AllowRead|qpactor.AllowWrite)
		e.excused(err, "exposing a region")
		if err != nil {
			return false
		}
		e.scratch = region
		e.w.cleanups = append(e.w.cleanups, func() { _ = region.Close() })
	}
	return e.scratch != nil
}

// longTransfer is a WRITE and a READ of the same bytes.
type longTransfer struct {
	size, content int
	// unfilled is how many bytes at the end of the source are left as they came.
	unfilled int
	// segments is how many blocks each is made of.
	segments int
	// announced gives a WRITE of one block its length as immediate data.
	announced           bool
	source, destination origin
}

// blocks cuts b into segments, last first, that lie in remote as they do in b.
func blocks(b qpactor.Buffer, remote qpactor.Remote, count int) (segments []qpactor.Segment) {
	count = min(count, b.Len()) // siw mishandles an empty READ that it has to queue.
	for i := count - 1; i >= 0; i-- {
		start, end := i*b.Len()/count, (i+1)*b.Len()/count
		segments = append(segments, qpactor.Segment{Local: b.Slice(start, end), Remote: remote, Offset: uint64(start)})
	}
	return segments
}

// readyToTransfer returns the connection, or nil. One transfer at a time may use the peer's scratch region.
func (e *end) readyToTransfer() *qpactor.Conn {
	if c := e.opened(); c != nil && e.opens.Load() > 0 && e.transferring.Load() == 0 && e.peer.exposeScratch() {
		return c
	}
	return nil
}

// transfer starts a long WRITE and, right behind it, a READ that must find those bytes.
// It does not wait for them, so that what follows meets them under way.
func (e *end) transfer(t longTransfer) {
	c := e.readyToTransfer()
	if c == nil {
		return
	}
	filled, remote := longNoise()[t.content:][:t.size-t.unfilled], e.peer.scratch.Remote()
	src, ok := e.lend(t.source, t.size)
	if !ok {
		return
	}
	copy(src.Bytes(), filled)
	written := e.startLong("a long WRITE", func(done func(error)) error {
		if !t.announced || e.pair.config.Raw || !e.w.can(provider.CapWriteImmediate) {
			return c.WriteBatchFunc(blocks(src.Buffer, remote, t.segments), done)
		}
		err := c.WriteImmediateFunc(remote, 0, src.Buffer, uint32(t.size), done)
		if err == nil {
			e.announced.Add(1)
		}
		return err
	}, func(error) { src.end() })
	if t.source != ordinary {
		src.end()
	}
	if !written {
		return
	}
	if dst, ok := e.lend(t.destination, t.size); ok {
		e.startLong("a long READ", func(done func(error)) error {
			return c.ReadBatchFunc(blocks(dst.Buffer, remote, t.segments), done)
		}, func(err error) {
			right := err != nil || bytes.HasPrefix(dst.Bytes(), filled) && allZero(dst.Bytes()[len(filled):])
			e.w.check(intact, right, "%s: %+v succeeded with the wrong bytes", e.name, t)
			dst.end()
		})
	}
}

// startLong reports whether the operation was accepted. ended runs either way.
func (e *end) startLong(what string, begin func(done func(error)) error, ended func(error)) bool {
	finish := func(err error) {
		ended(err)
		e.transferring.Add(-1)
	}
	e.transferring.Add(1)
	err := e.start(what, begin, func(err error) {
		e.excused(err, what)
		finish(err)
	})
	if err != nil {
		finish(err)
	}
	return err == nil
}
