package rpc

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file is the handler's view of an offer. server_scheduler.go moves the bytes.

// callOffer is what a server knows of a request's offer.
type callOffer struct {
	size int
	// keys describes the offer for each device of the client. The scheduler's lock guards it. It
	// begins in firstKeys, which spares an allocation.
	keys      []offerKeys
	firstKeys [1]offerKeys
	// keyBytes is what the sets that came after the request count against the byte limits. The
	// session's lock guards it.
	keyBytes int
	// waited is the nanoseconds spent in transfers that could poll for their own results.
	waited atomic.Int64
	// recalledOn is the connection of the latest kindRecall, while freeOffer has a goroutine.
	recalledOn atomic.Pointer[serverConn]
	// transfers is held for reading by each ReadOffer and WriteOffer under way.
	transfers sync.RWMutex
}

func newCallOffer(sets ...keySet) *callOffer {
	o := &callOffer{size: sets[0].size()}
	o.keys = o.firstKeys[:0]
	for _, set := range sets {
		o.keys = append(o.keys, newOfferKeys(set))
	}
	return o
}

// Place pairs all of Buffer with as many bytes of an offer, from Offset.
type Place struct {
	Offset int
	Buffer qpactor.Buffer
}

// Offered returns how many bytes the client has offered, in all the parts of [Request.Offer].
func (c *Call) Offered() int {
	if c.offer == nil {
		return 0
	}
	return c.offer.size
}

// ReadOffer fills dst, one buffer after another, from the client's offer. The parts of the offer
// count as one range, and reading begins offset bytes into it. dst may hold any buffers that
// [qpactor.Conn.ReadBatch] takes. Keep them until ReadOffer returns; the handler still owns them
// afterwards.
//
// The bytes move in slices, which take turns with those of the session's other calls. If the call's
// context ends, ReadOffer starts no further slice, and returns the context's error once the device
// is done with dst. A callback of an Inline loop cannot wait, so there ReadOffer returns an error
// at once.
func (c *Call) ReadOffer(offset int, dst ...qpactor.Buffer) error {
	return c.transferInRow(reading, offset, dst)
}

// WriteOffer writes src, one buffer after another, into the client's offer, beginning offset bytes
// into it. The client has the bytes once it has the answer. The handler still owns the buffers
// afterwards, and WriteOffer waits and gives up in the same way as [Call.ReadOffer].
func (c *Call) WriteOffer(offset int, src ...qpactor.Buffer) error {
	return c.transferInRow(writing, offset, src)
}

// ReadOfferBatch fills the buffers of any number of places, each as [Call.ReadOffer] would, and
// waits for one result. If any place is out of bounds, none is read.
func (c *Call) ReadOfferBatch(places []Place) error { return c.transferPlaces(reading, places) }

// WriteOfferBatch writes the buffers of any number of places, each as [Call.WriteOffer] would, and
// waits for one result. If any place is out of bounds, none is written. Where places overlap, a
// byte may come from either.
func (c *Call) WriteOfferBatch(places []Place) error { return c.transferPlaces(writing, places) }

func (c *Call) transferInRow(way direction, offset int, buffers []qpactor.Buffer) error {
	if err := c.checkBounds(offset, lengthOf(buffers)); err != nil {
		return err
	}
	t := newTransfer(c, way)
	for _, buffer := range buffers {
		t.add(Place{Offset: offset, Buffer: buffer})
		offset += buffer.Len()
	}
	return c.carryOut(t)
}

func (c *Call) transferPlaces(way direction, places []Place) error {
	for i, place := range places {
		if err := c.checkBounds(place.Offset, place.Buffer.Len()); err != nil {
			return fmt.Errorf("place %d: %w", i, err)
		}
	}
	t := newTransfer(c, way)
	for _, place := range places {
		t.add(place)
	}
	return c.carryOut(t)
}

func (c *Call) checkBounds(offset, size int) error {
	if offset < 0 || size > c.Offered()-offset {
		return fmt.Errorf("%w: %d bytes at offset %d, and the caller has offered %d",
			qpactor.ErrOutOfBounds, size, offset, c.Offered())
	}
	return nil
}

// carryOut gives a transfer to the session's scheduler, waits for it, and recycles it.
func (c *Call) carryOut(t *transfer) error {
	defer t.recycle()
	if t.size == 0 {
		return c.whyNoTransfer()
	}
	// Waiting for the lock could mean waiting for the loop, which the caller may be holding up. The
	// lock is held for long only by awaitTransfers, and then no transfer may begin anyway.
	for !c.offer.transfers.TryRLock() {
		if err := c.whyNoTransfer(); err != nil {
			return err
		}
	}
	defer c.offer.transfers.RUnlock()
	if err := c.whyNoTransfer(); err != nil {
		return err
	}
	scheduler := &c.conn.session.scheduler
	if whole := scheduler.takeWhole(t); whole != nil {
		began := time.Now()
		whole.moveWaiting()
		<-t.done
		c.offer.waited.Add(int64(time.Since(began)))
		return t.err
	}
	if err := c.conn.actor.Loop().MayWait(); err != nil {
		return fmt.Errorf("use an offer: %w", err)
	}
	scheduler.begin(t)
	if !await(&c.ctx, t.done) {
		scheduler.stop(t, whyEnded(&c.ctx))
		<-t.done
	}
	return t.err
}

// whyNoTransfer returns an error if the call has been answered, or its context has ended.
func (c *Call) whyNoTransfer() error {
	switch c.answeredBy.Load() {
	case byUser:
		return ErrAnswered
	case byLibrary:
		return c.ctx.end(errCallAnswered)
	}
	if c.ctx.hasEnded() {
		<-c.ctx.Done()
		return whyEnded(&c.ctx)
	}
	return nil
}

// isTransferring reports whether a ReadOffer or a WriteOffer has begun and has not returned.
func (c *Call) isTransferring() bool {
	if !c.offer.transfers.TryLock() {
		return true
	}
	c.offer.transfers.Unlock()
	return false
}

// awaitTransfers waits for the transfers under way. The call must have been answered, or its
// context must have ended, so that no other transfer can begin.
func (c *Call) awaitTransfers() {
	c.offer.transfers.Lock()
	c.offer.transfers.Unlock() //nolint:staticcheck // The lock is taken only to wait for its readers.
}

// freeOffer tells the client when the offer of a cancelled call is no longer used, so that it need
// not wait for a handler that is slow to answer. via is the connection on which the client asked,
// which without rails is also the one that the message must follow the call's WRITEs on.
func (c *Call) freeOffer(via *serverConn) {
	if c.offer.recalledOn.Swap(via) != nil {
		return
	}
	go func() {
		c.awaitTransfers()
		for {
			// If the connection has ended, the client has its offer back, or asks on another.
			latest := c.offer.recalledOn.Load()
			_ = waitingSender(latest.actor).send(&frame{kind: kindOfferFree, id: c.id})
			if c.offer.recalledOn.CompareAndSwap(latest, nil) {
				return
			}
		}
	}()
}
