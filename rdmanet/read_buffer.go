package rdmanet

import (
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const pageSize = 8 << 10

// page holds copies of messages that are smaller than pageSize. Retaining such a message would keep
// a whole receive buffer for a few bytes.
type page [pageSize]byte

var pagePool = sync.Pool{New: func() any { return new(page) }}

// segment is a run of unread bytes. They lie either in page or in retained.
type segment struct {
	data     []byte
	page     *page
	retained qpactor.Buffer
}

// readBuffer holds the bytes that have arrived and wait for Read.
type readBuffer struct {
	segments fifo.Queue[segment]
	size     int
}

// add appends the bytes of a message, from offset on. If they are many it retains the message, and
// otherwise it copies them.
func (b *readBuffer) add(m qpactor.Message, offset int) {
	rest := m.Data[offset:]
	b.size += len(rest)
	if len(rest) >= pageSize {
		retained := m.Retain()
		*b.segments.Add() = segment{data: retained.Bytes()[offset:], retained: retained}
		return
	}
	if n := b.segments.Len(); n > 0 {
		if last := b.segments.At(n - 1); last.page != nil {
			fits := min(len(rest), cap(last.data)-len(last.data))
			last.data = append(last.data, rest[:fits]...)
			rest = rest[fits:]
		}
	}
	if len(rest) > 0 {
		p := pagePool.Get().(*page)
		*b.segments.Add() = segment{data: append(p[:0], rest...), page: p}
	}
}

// read moves the oldest bytes into p, and returns how many it moved.
func (b *readBuffer) read(p []byte) (n int) {
	for n < len(p) && b.segments.Len() > 0 {
		first := b.segments.At(0)
		copied := copy(p[n:], first.data)
		n += copied
		first.data = first.data[copied:]
		if len(first.data) == 0 {
			b.dropFirst()
		}
	}
	b.size -= n
	return n
}

func (b *readBuffer) discard() {
	for b.segments.Len() > 0 {
		b.dropFirst()
	}
	b.size = 0
}

func (b *readBuffer) dropFirst() {
	first := b.segments.Pop()
	if first.page != nil {
		pagePool.Put(first.page)
	} else {
		first.retained.Release()
	}
}
