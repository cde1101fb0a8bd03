package qpactor

import (
	"bytes"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
)

// atomicSize is the size and the alignment of an atomic's target.
const atomicSize = 8

// opKind is what an operation does. opKinds has the properties of each kind.
type opKind uint8

const (
	opFlush opKind = iota
	opRead
	opWrite
	opWriteImmediate
	opFetchAdd
	opCompareSwap
)

var opKinds = [...]struct {
	// name begins the operation's errors.
	name   string
	opcode provider.Opcode
	// right is what the peer's region must allow.
	right Rights
	// feature is what errors call the capability that the opcode needs of both devices.
	feature string
}{
	opFlush: {name: "flush to", opcode: provider.OpSend},
	opRead:  {name: "read from", opcode: provider.OpRead, right: AllowRead},
	opWrite: {name: "write to", opcode: provider.OpWrite, right: AllowWrite},
	opWriteImmediate: {
		name: "write to", opcode: provider.OpWriteImmediate, right: AllowWrite, feature: "immediate data",
	},
	opFetchAdd:    {name: "fetch-add at", opcode: provider.OpFetchAdd, right: AllowAtomic, feature: "atomics"},
	opCompareSwap: {name: "compare-swap at", opcode: provider.OpCompareSwap, right: AllowAtomic, feature: "atomics"},
}

func (k opKind) String() string          { return opKinds[k].name }
func (k opKind) opcode() provider.Opcode { return opKinds[k].opcode }

// operation is a READ, a WRITE, an atomic or a flush, from the user's call to its one result.
// Operations are pooled. One whose caller has stopped waiting is left to the collector instead.
type operation struct {
	conn *Conn
	kind opKind
	// An atomic has one segment, with no local bytes.
	segments []Segment
	// holds keeps the segments' buffers until the operation has its result.
	holds      []holder
	immediate  uint32
	compareAdd uint64
	swap       uint64

	// The result goes to done or doneValue if one is set, and otherwise to a goroutine that waits
	// on finished. task is the method value callBack, which is kept to spare an allocation.
	done      func(error)
	doneValue func(uint64, error)
	finished  chan struct{}
	task      func()

	// The connection's lock guards the remaining fields.

	// next is where the bytes that have yet to be posted begin.
	next cursor
	// queued is set while the operation is in the outbox, where claim is its room.
	queued bool
	claim  flow.Claim
	// unfinished counts 1 while the operation is queued, and 1 for each request that the device has
	// for it. The result is due when it reaches 0.
	unfinished int
	value      uint64
	err        error
	// abandoned is set once the caller has stopped waiting.
	abandoned bool
	// sentPrefix is set once the peer has been told the length of a sliced WRITE's earlier slices.
	sentPrefix bool
	// discarded receives the byte that stands in for an empty READ.
	discarded [1]byte
}

var operations sync.Pool

func newOperation(kind opKind) *operation {
	op, ok := operations.Get().(*operation)
	if !ok {
		op = &operation{finished: make(chan struct{}, 1)}
		op.task = op.callBack
	}
	op.kind = kind
	return op
}

func (op *operation) hasCallback() bool { return op.done != nil || op.doneValue != nil }

// errorOf adds the operation's name and the peer's address to a cause.
func (op *operation) errorOf(cause error) error { return op.conn.errorOf(op.kind.String(), cause) }

// leaveQueueLocked gives back the operation's room in the outbox. The caller must then finish it.
func (op *operation) leaveQueueLocked() {
	op.queued = false
	op.conn.room.Refund(op.claim)
}

// Finish is finishLocked for the link, which calls it when a flush's wait is over, and for the
// teardown.
func (op *operation) Finish(err error) {
	c := op.conn
	c.actor.Lock()
	defer c.actor.Unlock()
	op.finishLocked(err)
}

// finishLocked ends one of the things that unfinished counts. When the count reaches 0 it hands
// over the result, which is the first error that any call was given.
func (op *operation) finishLocked(err error) {
	if err != nil {
		op.failLocked(err)
	}
	op.unfinished--
	if op.unfinished > 0 {
		return
	}
	// The buffers are let go first, since their owner may reuse them as soon as it has the result.
	op.dropBuffers()
	switch {
	case op.hasCallback():
		op.conn.postResultLocked(op.task)
	case op.abandoned:
		// Its entry may stay in the outbox for a while, and must not keep the caller's memory
		// alive.
		op.segments = nil
	default:
		op.finished <- struct{}{}
	}
}

// failLocked makes err the result, unless the operation has failed already.
func (op *operation) failLocked(err error) {
	if op.err == nil {
		op.err = op.errorOf(err)
	}
}

// callBack is the task that gives the result to the user's func.
func (op *operation) callBack() {
	done := op.done
	doneValue := op.doneValue
	value, err := op.recycle()
	if done != nil {
		done(err)
	} else {
		doneValue(value, err)
	}
}

// recycle returns the result, and puts the operation back in its pool.
func (op *operation) recycle() (uint64, error) {
	value := op.value
	err := op.err
	clear(op.segments)
	*op = operation{segments: op.segments[:0], holds: op.holds, finished: op.finished, task: op.task}
	operations.Put(op)
	return value, err
}

// abandonLocked is for a caller that has stopped waiting. It withdraws whatever has yet to be
// posted, except that a WRITE which has begun must finish. Such a WRITE goes on from a copy of any
// bytes that came from Bytes, since those are the caller's again.
func (op *operation) abandonLocked() {
	op.abandoned = true
	if !op.queued {
		return
	}
	hasBegun := op.next != cursor{}
	if op.kind == opRead || !hasBegun {
		op.conn.withdrawLocked(op)
		return
	}
	for i := int(op.next.part); i < len(op.segments); i++ {
		local := &op.segments[i].Local
		if local.ordinary {
			*local = Bytes(bytes.Clone(local.bytes()))
		}
	}
}

// holdBuffers holds every segment's buffer. If one has been released it holds none, and reports
// false. Neighbours that are slices of one buffer share a hold.
func (op *operation) holdBuffers() bool {
	for i := range op.segments {
		local := &op.segments[i].Local
		if i > 0 && local.sharesHoldWith(&op.segments[i-1].Local) {
			continue
		}
		if !local.hold() {
			op.dropBuffers()
			return false
		}
		if held := local.holder(); held != nil {
			op.holds = append(op.holds, held)
		}
	}
	return true
}

func (op *operation) dropBuffers() {
	for _, held := range op.holds {
		held.Drop()
	}
	clear(op.holds)
	op.holds = op.holds[:0]
}
