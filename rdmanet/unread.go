package rdmanet

import (
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// Messages smaller than a page are packed into pages, since each would otherwise hold a whole receive buffer.
type page [smallestChunk]byte

var pages = sync.Pool{New: func() any { return new(page) }}

// segment is unread bytes, in either a page or a retained message.
type segment struct {
	data     []byte
	page     *page
	retained qpactor.Buffer
}

// unread is the bytes that have arrived and wait for Read.
type unread struct {
	segments fifo.Queue[segment]
	size     int
}

func (u *unread) add(m qpactor.Message) {
	u.size += len(m.Data)
	if len(m.Data) >= len(page{}) {
		kept := m.Retain()
		*u.segments.Add() = segment{data: kept.Bytes(), retained: kept}
		return
	}
	rest := m.Data
	if n := u.segments.Len(); n > 0 {
		if last := u.segments.At(n - 1); last.page != nil {
			fits := min(len(rest), cap(last.data)-len(last.data))
			last.data, rest = append(last.data, rest[:fits]...), rest[fits:]
		}
	}
	if len(rest) > 0 {
		p := pages.Get().(*page)
		*u.segments.Add() = segment{data: append(p[:0], rest...), page: p}
	}
}

func (u *unread) read(into []byte) (n int) {
	for n < len(into) && u.segments.Len() > 0 {
		first := u.segments.At(0)
		copied := copy(into[n:], first.data)
		n += copied
		first.data = first.data[copied:]
		if len(first.data) == 0 {
			u.dropFirst()
		}
	}
	u.size -= n
	return n
}

func (u *unread) discard() {
	for u.segments.Len() > 0 {
		u.dropFirst()
	}
	u.size = 0
}

func (u *unread) dropFirst() {
	if first := u.segments.Pop(); first.page != nil {
		pages.Put(first.page)
	} else {
		first.retained.Release() // It fails only when repeated.
	}
}
