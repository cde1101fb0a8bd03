package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file cuts a ReadOffer or a WriteOffer into slices, and sees each slice through.

const (
	// maxSliceSegments keeps a slice of tiny places from taking longer than one of large places.
	maxSliceSegments = 1024
	// maxSliceLosses keeps a slice that itself breaks connections from doing so for ever.
	maxSliceLosses = 8
)

// direction says which way a transfer goes.
type direction uint8

const (
	reading direction = iota
	writing
)

// transfer is one call of ReadOffer, WriteOffer or their batch forms. Once it has begun, the
// scheduler's lock guards it until done is signalled.
type transfer struct {
	call *Call
	way  direction
	done chan struct{}
	size int
	// rest is what has yet to be cut into slices.
	rest fifo.Queue[piece]
	// out counts the slices that have not ended.
	out int
	err error
	// stopped is set if the call's context ended after the last slice had been started. The
	// transfer can still succeed, but no slice goes again.
	stopped error
}

// piece is a place, or part of one, with the times that it has been lost with a connection.
type piece struct {
	Place
	losses uint8
}

var transferPool = sync.Pool{New: func() any { return &transfer{done: make(chan struct{}, 1)} }}

func newTransfer(call *Call, way direction) *transfer {
	t := transferPool.Get().(*transfer)
	t.call = call
	t.way = way
	return t
}

func (t *transfer) add(place Place) {
	if place.Buffer.Len() > 0 {
		t.rest.Push(piece{Place: place})
		t.size += place.Buffer.Len()
	}
}

// fail drops what has not been started. The first error stands.
func (t *transfer) fail(err error) {
	t.err = cmp.Or(t.err, err)
	for t.rest.Len() > 0 {
		t.rest.Drop()
	}
}

func (t *transfer) recycle() {
	t.fail(nil)
	*t = transfer{done: t.done, rest: t.rest}
	transferPool.Put(t)
}

// offerKeys is a keySet in which an offset is quick to find.
type offerKeys struct {
	keySet
	// ends has the offset in the offer at which each part ends. It is nil if there is one part.
	ends []int
}

func newOfferKeys(set keySet) offerKeys {
	keys := offerKeys{keySet: set}
	if len(set.parts) == 1 {
		return keys
	}
	keys.ends = make([]int, len(set.parts))
	end := 0
	for i, part := range set.parts {
		end += int(part.Length)
		keys.ends[i] = end
	}
	return keys
}

// locate returns the part that has the byte at offset, and where in the part that lies.
func (k *offerKeys) locate(offset int) (_ qpactor.Remote, within int) {
	i, _ := slices.BinarySearch(k.ends, offset+1)
	if i > 0 {
		offset -= k.ends[i-1]
	}
	return k.parts[i], offset
}

// slice is one batch of READs or WRITEs on one connection.
type slice struct {
	transfer *transfer
	conn     *serverConn
	size     int
	// pieces and segments say the same, for the offer and for conn.
	pieces   []piece
	segments []qpactor.Segment
	// onResult is the method value takeResult, which is kept to spare an allocation.
	onResult func(error)

	// The scheduler's lock guards the remaining fields. due counts the results and receipts that
	// have yet to come.
	due    int
	err    error
	isLost bool
}

var slicePool sync.Pool

// cut takes the next slice of up to size bytes off the transfer. A new segment begins wherever
// either side has a boundary.
func (t *transfer) cut(conn *serverConn, keys *offerKeys, size int) *slice {
	s, ok := slicePool.Get().(*slice)
	if !ok {
		s = new(slice)
		s.onResult = s.takeResult
	}
	s.transfer = t
	s.conn = conn
	for t.rest.Len() > 0 && s.size < size && len(s.segments) < maxSliceSegments {
		next := t.rest.At(0)
		part, within := keys.locate(next.Offset)
		n := min(next.Buffer.Len(), int(part.Length)-within, size-s.size)
		taken := *next
		taken.Buffer = next.Buffer.Slice(0, n)
		s.pieces = append(s.pieces, taken)
		s.segments = append(s.segments, qpactor.Segment{Local: taken.Buffer, Remote: part, Offset: uint64(within)})
		s.size += n

		next.Offset += n
		next.Buffer = next.Buffer.Slice(n, next.Buffer.Len())
		if next.Buffer.Len() == 0 {
			t.rest.Drop()
		}
	}
	s.due = 1
	if s.needsReceipt() {
		s.due++
	}
	t.out++
	return s
}

func (s *slice) recycle() {
	clear(s.pieces)
	clear(s.segments)
	*s = slice{pieces: s.pieces[:0], segments: s.segments[:0], onResult: s.onResult}
	slicePool.Put(s)
}

// needsReceipt is false without rails, since there the answer follows the WRITEs on their own
// connection.
func (s *slice) needsReceipt() bool { return s.transfer.way == writing && s.conn.session.hasRails() }

// start gives the slice to its connection, and never waits. If the connection will not take it now,
// a goroutine waits in its place, or gets the error.
func (s *slice) start() {
	conn := s.conn
	needsReceipt := s.needsReceipt()
	start := conn.actor.ReadBatchFunc
	if s.transfer.way == writing {
		start = conn.actor.WriteBatchFunc
	}
	if start(s.segments, s.onResult) != nil {
		go s.moveWaiting()
	} else if needsReceipt {
		conn.receipts.expect(conn.actor, s)
	}
}

// moveWaiting gives the slice to its connection, and waits for the result without a callback.
func (s *slice) moveWaiting() {
	move := s.conn.actor.ReadBatch
	if s.transfer.way == writing {
		move = s.conn.actor.WriteBatch
	}
	err := move(context.Background(), s.segments)
	if s.needsReceipt() {
		s.conn.receipts.expect(s.conn.actor, s)
	}
	s.takeResult(err)
}

// takeResult takes the result of the slice's batch. With rails, a failure needs a receipt to tell
// whose fault it is: if the connection still works, it is the slice's own.
func (s *slice) takeResult(err error) {
	scheduler := &s.conn.session.scheduler
	scheduler.mu.Lock()
	s.err = err
	if err != nil && s.conn.session.hasRails() {
		scheduler.mu.Unlock()
		s.conn.receipts.expect(s.conn.actor, s)
		return
	}
	scheduler.advanceAndUnlock(s)
}

func (s *slice) arrived() {
	scheduler := &s.conn.session.scheduler
	scheduler.mu.Lock()
	scheduler.advanceAndUnlock(s)
}

func (s *slice) lost() {
	scheduler := &s.conn.session.scheduler
	scheduler.mu.Lock()
	s.isLost = true
	scheduler.advanceAndUnlock(s)
}

// end hands the outcome of a slice to its transfer. It reports whether the slice is to go again.
func (s *slice) end() (goesAgain bool) {
	t := s.transfer
	t.out--
	session := s.conn.session
	switch {
	case !s.isLost && s.err == nil:
		s.conn.bytesMoved += uint64(s.size)
	case !s.isLost || t.err != nil:
		t.fail(s.err)
	case t.stopped != nil:
		t.fail(t.stopped)
	case session.ctx.Err() != nil:
		t.fail(errors.Join(whyEnded(session.ctx), s.err))
	case slices.ContainsFunc(s.pieces, func(p piece) bool { return p.losses == maxSliceLosses }):
		t.fail(errors.Join(fmt.Errorf("%d connections in a row were lost with the same slice of an offer",
			maxSliceLosses+1), s.err))
	default:
		for _, p := range slices.Backward(s.pieces) {
			p.losses++
			*t.rest.AddFront() = p
		}
		return true
	}
	return false
}
