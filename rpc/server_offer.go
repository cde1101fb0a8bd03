package rpc

import (
	"context"
	"fmt"
	"slices"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// largestSegment is what the ports of all known devices take in one READ or WRITE.
const largestSegment = 1 << 30

// Offered returns how many bytes the caller has offered, in all the parts of [Request.Offer].
func (c *Call) Offered() (size int) {
	for _, part := range c.offer {
		size += int(part.Length)
	}
	return size
}

// ReadOffer fills dst, one buffer after another, from the caller's offer, whose parts count as joined end
// to end. It begins offset bytes into that. The buffers are as for [qpactor.Conn.ReadBatch], and stay the handler's.
//
// It waits until the device has let go of them, even if the call's context ends meanwhile. So an
// inline callback gets an error at once.
func (c *Call) ReadOffer(offset int, dst ...qpactor.Buffer) error {
	return c.transfer((*qpactor.Conn).ReadBatch, offset, dst)
}

// WriteOffer is [Call.ReadOffer] in the other direction. The caller has the bytes once it has the answer.
func (c *Call) WriteOffer(offset int, src ...qpactor.Buffer) error {
	return c.transfer((*qpactor.Conn).WriteBatch, offset, src)
}

func (c *Call) transfer(move func(*qpactor.Conn, context.Context, []qpactor.Segment) error, offset int, local []qpactor.Buffer) error {
	if size := lengthOf(local); offset < 0 || size > c.Offered()-offset {
		return fmt.Errorf("%w: %d bytes at offset %d, and the caller has offered %d", qpactor.ErrOutOfBounds, size, offset, c.Offered())
	}
	// The lock too can be a wait for the loop: an answer takes it behind the transfers that have begun.
	if err := c.link.conn.Loop().MayWait(); err != nil {
		return fmt.Errorf("use an offer: %w", err)
	}
	c.transfers.RLock()
	defer c.transfers.RUnlock()
	switch answerer := c.answerer.Load(); {
	case answerer == user:
		return ErrAnswered
	case answerer == library:
		return c.ctx.end(errCallAnswered)
	case c.ctx.Err() != nil:
		return whyEnded(&c.ctx)
	}
	for batch := range slices.Chunk(pairUp(c.offer, uint64(offset), local), qpactor.MaxParts) {
		if err := move(c.link.conn, context.Background(), batch); err != nil {
			return err
		}
	}
	return nil
}

// pairUp cuts both sides at each other's edges. The offer must hold all of local after offset.
func pairUp(offer []qpactor.Remote, offset uint64, local []qpactor.Buffer) (segments []qpactor.Segment) {
	for _, rest := range local {
		for rest.Len() > 0 {
			for offset >= offer[0].Length {
				offset, offer = offset-offer[0].Length, offer[1:]
			}
			n := int(min(uint64(rest.Len()), offer[0].Length-offset, largestSegment))
			segments = append(segments, qpactor.Segment{Local: rest.Slice(0, n), Remote: offer[0], Offset: offset})
			rest, offset = rest.Slice(n, rest.Len()), offset+uint64(n)
		}
	}
	return segments
}
