package qpactor

import (
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/queues"
)

const (
	// smallMessage is the most bytes that wait in the send queue's own entry.
	smallMessage = 80
	// MaxParts is the most parts of one message, and the most segments of one batch.
	MaxParts = 4096
)

// content is the bytes of a message or datagram that waits to be sent. It holds their memory.
type content struct {
	// Unless indirect is set the bytes are in small, which comes first to share cache lines with the item's own fields.
	indirect bool
	// own means that the one part is the library's copy, whose headroom may take a header.
	own   bool
	small [smallMessage]byte
	// one is its only part, unless list is set.
	one  [1]Buffer
	list *partList
}

// partList is the parts of a gathered message.
type partList struct{ parts []Buffer }

var partLists = sync.Pool{New: func() any { return new(partList) }}

// Drop lets go of the parts and the list.
func (l *partList) Drop() {
	dropParts(l.parts)
	clear(l.parts)
	l.parts = l.parts[:0]
	partLists.Put(l)
}

// parts returns the parts of content of that size.
func (ct *content) parts(size uint32) []Buffer {
	if ct.list != nil {
		return ct.list.parts
	}
	if !ct.indirect {
		ct.one[0] = Bytes(ct.small[:size])
	}
	return ct.one[:]
}

// resources passes the content's hold on to a work request.
func (ct *content) resources() queues.Resources {
	if ct.list != nil {
		return queues.Resources{Held: ct.list}
	}
	return queues.Resources{Held: ct.one[0].holder()}
}

// adopt makes buf, which the library has filled, the content.
func (ct *content) adopt(buf *bufpool.Buffer, size int) {
	ct.one[0], ct.list, ct.indirect, ct.own = held(buf, size), nil, true, true
}

// held returns a buffer that nobody owns, and that goes back to its pool when it is dropped.
func held(buf *bufpool.Buffer, size int) Buffer {
	b := lend(buf, size)
	buf.Take(b.ticket)
	return b
}

// cursor is a place in a list of parts.
type cursor struct{ part, offset uint32 }

// next returns the bytes that follow, as far as their part goes and up to most. There must be some.
func (cur *cursor) next(parts []Buffer, most int) Buffer {
	part, start := &parts[cur.part], int(cur.offset)
	end := min(part.Len(), start+most)
	cur.offset = uint32(end)
	if end == part.Len() {
		cur.part, cur.offset = cur.part+1, 0
	}
	return part.Slice(start, end)
}

// read fills into with the bytes that follow.
func (cur *cursor) read(parts []Buffer, into []byte) {
	for len(into) > 0 {
		piece := cur.next(parts, len(into))
		into = into[copy(into, piece.data):]
	}
}

func sizeOf(parts []Buffer) (size int, err error) {
	if len(parts) > MaxParts {
		return 0, fmt.Errorf("%w: %d parts, and the limit is %d", ErrTooLarge, len(parts), MaxParts)
	}
	for i := range parts {
		size += parts[i].Len()
	}
	return size, nil
}

// copyBuffer returns room for a copy. One that will go out soon lies in registered memory, and is not copied again.
func (c *core) copyBuffer(size int, soon bool) *bufpool.Buffer {
	if soon {
		if buf := c.device.SpareSend(size); buf != nil {
			return buf
		}
	}
	return bufpool.Plain(size)
}

// gather fills ct from parts, which have size bytes in all, and reports false
// if one is no longer the caller's. It copies the ordinary bytes among them or, with
// flatten, all. The caller still owns its pooled parts, and releases them once ct is queued.
func (c *core) gather(ct *content, parts []Buffer, size int, flatten, soon bool) bool {
	if !holdParts(parts) {
		return false
	}
	toCopy := 0
	for i := range parts {
		if parts[i].borrowed || flatten {
			toCopy += parts[i].Len()
		}
	}
	switch {
	case size <= smallMessage:
		copyOut(ct.small[:], parts)
	case toCopy == size:
		buf := c.copyBuffer(size, soon)
		copyOut(buf.Payload(size), parts)
		ct.adopt(buf, size)
	case len(parts) == 1:
		ct.one[0], ct.indirect = parts[0], true
	default:
		ct.list, ct.indirect = c.listParts(parts, toCopy, soon), true
	}
	return true
}

// holdParts holds every part, or else none, and reports false if one is no longer the caller's.
func holdParts(parts []Buffer) bool {
	for i := range parts {
		if !parts[i].hold() {
			dropParts(parts[:i])
			return false
		}
	}
	return true
}

func dropParts(parts []Buffer) {
	for i := range parts {
		parts[i].drop()
	}
}

func copyParts(into []byte, parts []Buffer) {
	for i := range parts {
		into = into[copy(into, parts[i].data):]
	}
}

// copyOut copies held parts, and lets go of them.
func copyOut(into []byte, parts []Buffer) {
	copyParts(into, parts)
	dropParts(parts)
}

// listParts takes over held parts. The toCopy ordinary bytes among them go into one buffer.
func (c *core) listParts(parts []Buffer, toCopy int, soon bool) *partList {
	list := partLists.Get().(*partList)
	var room Buffer
	if toCopy > 0 {
		room = lend(c.copyBuffer(toCopy, soon), toCopy)
		defer room.Release()
	}
	for _, part := range parts {
		if part.Len() == 0 {
			part.drop()
			continue
		}
		if part.borrowed {
			n := copy(room.data, part.data)
			part, room = room.Slice(0, n), room.Slice(n, room.Len())
			part.hold()
		}
		list.parts = append(list.parts, part)
	}
	return list
}

func releaseAll(parts []Buffer) {
	for i := range parts {
		parts[i].Release()
	}
}
