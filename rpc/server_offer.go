package rpc

import (
	"context"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// maxSegmentSize is a length that the ports of all known devices take in one READ or WRITE.
const maxSegmentSize = 1 << 30

// Offered returns how many bytes the client has offered, in all the parts of [Request.Offer].
func (c *Call) Offered() (size int) {
	for _, part := range c.offer {
		size += int(part.Length)
	}
	return size
}

// ReadOffer fills dst, one buffer after another, from the client's offer. The parts of the offer
// count as one range, and reading begins offset bytes into it. dst may hold any buffers that
// [qpactor.Conn.ReadBatch] takes, and the handler still owns them afterwards.
//
// ReadOffer waits until the device is done with dst, even if the call's context ends meanwhile. A
// callback of an Inline loop cannot wait, so there ReadOffer returns an error at once.
func (c *Call) ReadOffer(offset int, dst ...qpactor.Buffer) error {
	return c.transfer((*qpactor.Conn).ReadBatch, offset, dst)
}

// WriteOffer writes src, one buffer after another, into the client's offer, beginning offset bytes
// into it. The client has the bytes once it has the answer. The handler still owns the buffers
// afterwards, and WriteOffer waits for the device in the same way as [Call.ReadOffer].
func (c *Call) WriteOffer(offset int, src ...qpactor.Buffer) error {
	return c.transfer((*qpactor.Conn).WriteBatch, offset, src)
}

// batchFunc is ReadBatch or WriteBatch of qpactor.Conn.
type batchFunc func(*qpactor.Conn, context.Context, []qpactor.Segment) error

func (c *Call) transfer(move batchFunc, offset int, local []qpactor.Buffer) error {
	if size := lengthOf(local); offset < 0 || size > c.Offered()-offset {
		return fmt.Errorf("%w: %d bytes at offset %d, and the caller has offered %d",
			qpactor.ErrOutOfBounds, size, offset, c.Offered())
	}
	// This check comes before the lock, because taking the lock can also mean waiting for the loop:
	// awaitTransfers may already be waiting for the lock, behind the transfers under way.
	if err := c.conn.actor.Loop().MayWait(); err != nil {
		return fmt.Errorf("use an offer: %w", err)
	}
	c.transfers.RLock()
	defer c.transfers.RUnlock()
	switch c.answeredBy.Load() {
	case byUser:
		return ErrAnswered
	case byLibrary:
		return c.ctx.end(errCallAnswered)
	}
	if c.ctx.Err() != nil {
		return whyEnded(&c.ctx)
	}
	segments := segmentsOf(c.offer, uint64(offset), local)
	for batch := range slices.Chunk(segments, qpactor.MaxParts) {
		if err := move(c.conn.actor, context.Background(), batch); err != nil {
			return err
		}
	}
	return nil
}

// isTransferring reports whether a ReadOffer or a WriteOffer has begun and has not returned.
func (c *Call) isTransferring() bool {
	if !c.transfers.TryLock() {
		return true
	}
	c.transfers.Unlock()
	return false
}

// awaitTransfers waits for the transfers under way. The call must have been answered, so that no
// other transfer can begin.
func (c *Call) awaitTransfers() {
	c.transfers.Lock()
	c.transfers.Unlock() //nolint:staticcheck // The lock is taken only to wait for its readers.
}

// segmentsOf pairs the local buffers with the offer's bytes from offset on. A new segment begins
// wherever either side has a boundary. The offer must be long enough for all of local.
func segmentsOf(offer []qpactor.Remote, offset uint64, local []qpactor.Buffer) (segments []qpactor.Segment) {
	for _, rest := range local {
		for rest.Len() > 0 {
			for offset >= offer[0].Length {
				offset -= offer[0].Length
				offer = offer[1:]
			}
			n := int(min(uint64(rest.Len()), offer[0].Length-offset, maxSegmentSize))
			segments = append(segments, qpactor.Segment{Local: rest.Slice(0, n), Remote: offer[0], Offset: offset})
			rest = rest.Slice(n, rest.Len())
			offset += uint64(n)
		}
	}
	return segments
}
