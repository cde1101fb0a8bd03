package queues

import (
	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// receives holds the buffers of one receive queue, which is either a link's own or an SRQ. Once the
// queue is in use, it belongs to the reactor.
type receives struct {
	// slots holds the buffer of each receive. A slot is nil while its buffer is lent to an owner.
	slots []*bufpool.Buffer
	// id is the id of the queue's requests, without the index.
	id    uint64
	queue provider.Queue
	// posted counts the receives that are in the batch or with the device.
	posted int32
	// A receive starts at offset in its buffer, and takes length bytes.
	offset, length uint32
}

// newReceives describes receives that take lead bytes of a buffer's headroom and size bytes of its
// payload.
func newReceives(lead, size int) receives {
	return receives{offset: uint32(bufpool.Headroom - lead), length: uint32(lead + size)}
}

// take lends out the buffer of a receive that has completed. It returns nil for a completion that
// has been seen before.
func (r *receives) take(slot uint32) *bufpool.Buffer {
	if uint(slot) >= uint(len(r.slots)) || r.slots[slot] == nil {
		return nil
	}
	buf := r.slots[slot]
	r.slots[slot] = nil
	r.posted--
	return buf
}

// fillRequest makes wr the receive of that slot and the last of its chain, and counts it as posted.
func (r *receives) fillRequest(wr *provider.RecvWR, slot uint32, buf *bufpool.Buffer) {
	r.posted++
	wr.ID = r.id | uint64(slot)
	wr.Chaining = provider.Chaining{}
	wr.Only.Addr = buf.Addr + uint64(r.offset)
	wr.Only.Length = r.length
	wr.Only.LKey = buf.Key
}

// release returns the buffers that are not lent out to their pool.
func (r *receives) release() {
	putAll(r.slots)
	r.slots = nil
}

func putAll(buffers []*bufpool.Buffer) {
	for _, buf := range buffers {
		if buf != nil {
			buf.Put()
		}
	}
}

// getReceiveBuffers returns count buffers of that size. After an error it returns those that it did
// get, which the caller then owns. It is slow.
func (d *Device) getReceiveBuffers(count, size int) (buffers []*bufpool.Buffer, err error) {
	for range count {
		buf, err := d.Receives.Get(size, bufpool.Newcomer)
		if err != nil {
			return buffers, err
		}
		buffers = append(buffers, buf)
	}
	return buffers, nil
}
