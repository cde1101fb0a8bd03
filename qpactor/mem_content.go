package qpactor

import (
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/queues"
)

// smallMessage is the size of the largest message that is stored in its outbox entry itself.
const smallMessage = 80

// content is the bytes of a message or datagram that waits to be sent. They are in one of three
// places: in small, in the single buffer one, or in the buffers of list. The content has a hold on
// each of its buffers, which keeps that buffer from being reused even after the user has released
// it.
type content struct {
	// indirect is set unless the bytes are in small.
	indirect bool
	// own means that the single buffer is the library's own copy, so a header may go in its
	// headroom.
	own bool
	// onDevice means that some of the bytes are device memory, which must not be copied.
	onDevice bool
	// small comes early, so that it shares cache lines with the other fields of the outbox entry.
	small [smallMessage]byte
	// one is an array so that parts can return it as a slice without allocating.
	one  [1]Buffer
	list *partList
}

// partList is the held parts of a gathered message.
type partList struct{ parts []Buffer }

var partLists = sync.Pool{New: func() any { return new(partList) }}

// Drop ends the holds on the parts, and recycles the list.
func (l *partList) Drop() {
	dropParts(l.parts)
	clear(l.parts)
	l.parts = l.parts[:0]
	partLists.Put(l)
}

// parts returns the content as a list of buffers. The caller gives its size, which the outbox entry
// keeps.
func (ct *content) parts(size uint32) []Buffer {
	if ct.list != nil {
		return ct.list.parts
	}
	if !ct.indirect {
		ct.one[0] = Bytes(ct.small[:size])
	}
	return ct.one[:]
}

// resources returns the content's holds, for a work request to take over.
func (ct *content) resources() queues.Resources {
	if ct.list != nil {
		return queues.Resources{Held: ct.list}
	}
	return queues.Resources{Held: ct.one[0].holder()}
}

// adopt makes buf the content. The library has copied size bytes into it.
func (ct *content) adopt(buf *bufpool.Buffer, size int) {
	ct.one[0] = heldBuffer(buf, size)
	ct.list = nil
	ct.indirect = true
	ct.own = true
}

// heldBuffer returns buf with one hold and no owner, so that a drop returns it to its pool.
func heldBuffer(buf *bufpool.Buffer, size int) Buffer {
	b := lend(buf, size)
	buf.Take(b.ticket)
	return b
}

// copyBuffer returns a buffer for a copy of size bytes. If registered is set, the buffer is
// registered memory where possible, which saves a second copy when it is posted.
func (c *core) copyBuffer(size int, registered bool) *bufpool.Buffer {
	if registered {
		if buf := c.device.TrySendBuffer(size); buf != nil {
			return buf
		}
	}
	return bufpool.Plain(size)
}

// copyOptions says how gather copies a message's parts.
type copyOptions struct {
	// allParts copies even the parts that could be sent in place, to get the bytes in one piece.
	allParts bool
	// registered puts the copy into registered memory where possible.
	registered bool
}

// gather fills ct from parts, which have size bytes in all. It reports false if a part has been
// released. It copies the ordinary bytes and holds the other parts, except that it copies
// everything if the options ask for that, or if the message is small and all in host memory.
//
// The caller still owns the pooled parts, and releases them once ct has been queued.
func (c *core) gather(ct *content, parts []Buffer, size int, copying copyOptions) bool {
	if !holdParts(parts) {
		return false
	}
	toCopy := 0
	for i := range parts {
		ct.onDevice = ct.onDevice || parts[i].hasDeviceBytes()
		if parts[i].ordinary || copying.allParts {
			toCopy += parts[i].Len()
		}
	}
	switch {
	case size <= smallMessage && !ct.onDevice:
		copyOut(ct.small[:], parts)
	case toCopy == size:
		buf := c.copyBuffer(size, copying.registered)
		copyOut(buf.Payload(size), parts)
		ct.adopt(buf, size)
	case len(parts) == 1:
		ct.one[0] = parts[0]
		ct.indirect = true
	default:
		ct.list = c.listParts(parts, toCopy, copying.registered)
		ct.indirect = true
	}
	return true
}

// listParts returns a list that takes over the holds on parts. It leaves out empty parts, and
// copies the ordinary bytes, of which there are toCopy in all, into slices of one buffer.
func (c *core) listParts(parts []Buffer, toCopy int, registered bool) *partList {
	list := partLists.Get().(*partList)
	// unused is what remains of the buffer for the copies. Each copy takes its own hold on it.
	var unused Buffer
	if toCopy > 0 {
		unused = lend(c.copyBuffer(toCopy, registered), toCopy)
		defer unused.Release()
	}
	for _, part := range parts {
		if part.Len() == 0 {
			part.drop()
			continue
		}
		if part.ordinary {
			n := copyCached(unused.bytes(), part.bytes())
			part = unused.Slice(0, n)
			part.hold()
			unused = unused.Slice(n, unused.Len())
		}
		list.parts = append(list.parts, part)
	}
	return list
}
