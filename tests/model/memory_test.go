package model

import (
	"bytes"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file is the memory that the model gives the library.

// origin is where a Buffer's bytes come from.
type origin uint8

const (
	ordinary origin = iota
	pooled
	pooledForReads
	registered
	// registeredWritable is what a READ needs on iWARP to land in place.
	registeredWritable
	// registeredEverywhere belongs to all the loops of its host.
	registeredEverywhere
	// pooledElsewhere comes from the peer's host, and so has to be copied.
	pooledElsewhere
	origins
)

// loan is a Buffer, with the way to give it up.
type loan struct {
	qpactor.Buffer
	// end may be called while the library still uses pooled or registered bytes. As soon as that is over they are overwritten.
	end func()
	// region is set for registered bytes.
	region *qpactor.Region
}

// lend returns size bytes for use on the end's connection, and false if a fault has left none.
func (e *end) lend(from origin, size int) (loan, bool) {
	memory := e.conn.Load().Memory()
	if peer := e.peer.conn.Load(); from == pooledElsewhere && peer != nil {
		memory = peer.Memory()
	}
	var b qpactor.Buffer
	var region *qpactor.Region
	var own []byte
	var err error
	switch from {
	case ordinary:
		own = make([]byte, size)
		return loan{qpactor.Bytes(own), func() { clear(own) }, nil}, true
	case pooled, pooledElsewhere:
		b, err = memory.NewBuffer(size)
	case pooledForReads:
		b, err = memory.NewReadBuffer(size)
	case registeredEverywhere:
		own = make([]byte, size+1)
		region, err = qpactor.Register(own, 0, e.loops...)
	default:
		own = make([]byte, size+1)
		region, err = memory.Register(own, map[origin]qpactor.Rights{registeredWritable: qpactor.AllowWrite}[from])
	}
	e.excused(err, "getting memory")
	if err != nil {
		return loan{}, false
	}
	if region == nil {
		e.w.check(intact, allZero(b.Bytes()), "%s: a new buffer of %d bytes holds another's", e.name, size)
		return loan{b, func() { b.Release() }, nil}, true
	}
	e.w.reuseWhenDone(region, own)
	return loan{region.Buffer(1, size), func() { _ = region.Close() }, region}, true
}

// reuseWhenDone overwrites a region's memory the moment that the library says it may.
func (w *world) reuseWhenDone(region *qpactor.Region, own []byte) {
	w.regions.Add(1)
	go func() {
		select {
		case <-region.Done():
			clear(own)
			w.regions.Add(-1)
		case <-w.over:
		}
	}()
}

// sendParts sends data as one message of a part from each origin, and gives them all up at once.
func (e *end) sendParts(data []byte, from []origin) error {
	var parts []qpactor.Buffer
	for i, o := range from {
		piece := data[i*len(data)/len(from) : (i+1)*len(data)/len(from)]
		l, ok := e.lend(o, len(piece))
		if !ok {
			return errNoMemory
		}
		defer l.end()
		// Zeros are left to the new buffer.
		copy(l.Bytes(), bytes.TrimRight(piece, "\x00"))
		parts = append(parts, l.Buffer)
	}
	return e.conn.Load().SendParts(parts...)
}

// placer chooses where an end's long messages go. Only the end's callbacks use it.
type placer struct {
	asked int
	// size is that of the message that it was last asked about, and chosen is for it.
	size   int
	chosen *loan
}

func (e *end) place(size int, first []byte) qpactor.Buffer {
	p := &e.placer
	e.w.check(intact, wellFormed(first) && size > len(first), "%s: %d bytes do not begin a message of %d", e.name, len(first), size)
	e.w.check(serial, p.size == 0, "%s: it was asked about a message before it had the last", e.name)
	p.asked++
	p.size = size
	from := origin(p.asked % int(origins+1))
	if from == origins {
		return qpactor.Buffer{}
	}
	l, ok := e.lend(from, size+p.asked%2)
	if ok {
		p.chosen = &l
	}
	return l.Buffer
}

// checkPlace returns the func to call once the message, which is nil if it never came, has been dealt with.
func (e *end) checkPlace(data []byte) (done func()) {
	p := &e.placer
	size, chosen := p.size, p.chosen
	p.size, p.chosen = 0, nil
	e.w.check(intact, data == nil || size == 0 || size == len(data), "%s: a message of %d bytes was announced as %d", e.name, len(data), size)
	if chosen == nil {
		return func() {}
	}
	e.w.check(intact, data == nil || &data[0] == &chosen.Bytes()[0], "%s: a message is not in the place that was chosen", e.name)
	return chosen.end
}

// guard checks at the end of the run that nothing has touched ordinary bytes since now.
func (w *world) guard(own []byte, what string) {
	for i := range own {
		own[i] = 0xAA
	}
	w.cleanups = append(w.cleanups, func() {
		w.check(intact, bytes.Count(own, []byte{0xAA}) == len(own), "%s changed its caller's bytes after it had returned", what)
	})
}
