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
		if e.excused(err, "exposing a region"); err != nil {
			return false
		}
		e.scratch = region
		e.w.cleanups = append(e.w.cleanups, func() { _ = region.Close() })
	}
	return e.scratch != nil
}

// transfer starts a long WRITE and, right behind it, a READ that must find those bytes. It does
// not wait for them, so that what follows meets them under way. An announced WRITE has its length as immediate data.
func (e *end) transfer(size, content int, announced bool) {
	c := e.opened()
	if c == nil || e.opens.Load() == 0 || e.transferring.Load() > 0 || !e.peer.exposeScratch() {
		return
	}
	want, remote := longNoise()[content:][:size], e.peer.scratch.Remote()
	announced = announced && !e.pair.config.Raw && e.w.can(provider.CapWriteImmediate)
	written := e.startLong("a long WRITE", size, func(b qpactor.Buffer, done func(error)) error {
		copy(b.Bytes(), want)
		if !announced {
			return c.WriteFunc(remote, 0, b, done)
		}
		err := c.WriteImmediateFunc(remote, 0, b, uint32(size), done)
		if err == nil {
			e.announced.Add(1)
		}
		return err
	}, want)
	if written {
		e.startLong("a long READ", size, func(b qpactor.Buffer, done func(error)) error {
			clear(b.Bytes())
			return c.ReadFunc(b, remote, 0, done)
		}, want)
	}
}

// startLong reports whether the operation was accepted. If it succeeds, its buffer must then hold want.
func (e *end) startLong(what string, size int, begin func(b qpactor.Buffer, done func(error)) error, want []byte) bool {
	b, err := e.conn.Load().Memory().NewReadBuffer(size)
	if e.excused(err, "getting a buffer"); err != nil {
		return false
	}
	finish := func() {
		b.Release()
		e.transferring.Add(-1)
	}
	e.transferring.Add(1)
	err = e.start(what, func(done func(error)) error { return begin(b, done) }, func(err error) {
		e.excused(err, what)
		e.w.check(intact, err != nil || bytes.Equal(want, b.Bytes()), "%s: %s of %d bytes succeeded with the wrong ones", e.name, what, size)
		finish()
	})
	if err != nil {
		finish()
	}
	return err == nil
}
