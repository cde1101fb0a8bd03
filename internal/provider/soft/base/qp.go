//go:build linux

package base

import (
	"errors"
	"net"
	"sync"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

// Transport is the RC or UD QP that embeds a [QP]. Posts and arrivals enter the transport directly,
// so the QP calls it only when its state changes, or when an empty SRQ gets receives again.
type Transport interface {
	provider.QP
	// Closed reports whether the QP has been closed. It takes the QP's Mutex.
	Closed() bool

	// The remaining methods are called with the QP's Mutex held.

	// Advance does whatever the queues and sockets now allow.
	Advance()
	// BeginReceiving is called just before Modify moves the QP to RTR.
	BeginReceiving()
	// Halt stops all traffic, because the QP has failed or is being reset or closed. The cause is
	// nil for an orderly end.
	Halt(cause error)
	// CheckClose returns the reason why the QP cannot be closed yet, if there is one.
	CheckClose() error
	// CloseSockets frees what the transport still holds after the Halt of a QP that is closing.
	CloseSockets()
}

// QP is the part of a queue pair that does not depend on its transport: the state, the two work
// queues, and the way to the CQs.
//
// Any goroutine may call the methods of [provider.QP], and those that say so. All the others are
// for the transport, which must hold Mutex.
type QP struct {
	// These fields are set before the QP is used, and never change.
	Device         *Device
	Domain         *PD
	sendCQ, recvCQ *cq
	srq            *SRQ
	number         uint32
	limits         provider.QPLimits
	signalAll      bool
	kind           provider.QPType
	transport      Transport

	// ForeignPeer is set once the QP is connected to an iWARP stack other than this provider.
	ForeignPeer atomic.Bool
	// awaitsSRQ means that the QP is on its SRQ's waiting list. The SRQ's lock guards it.
	awaitsSRQ bool

	// Mutex guards the fields below it, and all of the transport's state.
	Mutex  sync.Mutex
	Attr   provider.QPAttr
	closed bool
	// overrun means that a CQ had no room for one of this QP's completions.
	overrun bool

	// Sends holds the send requests that have not completed, the oldest first.
	Sends fifo.Queue[Send]
	// Inline holds the bytes of the inline requests in Sends, and the lists of those with
	// SendBlocks, in order, until the transport drops them.
	Inline memory.Spool
	// usedSendSlots counts the send requests that no polled completion has covered yet.
	usedSendSlots *atomic.Int32
	// unsignalled counts the send requests that have ended with no completion since the QP's last
	// send completion.
	unsignalled int32

	receives receiveQueue
	// current is the receive that a message is filling. It is valid while receiving is set.
	current   receive
	receiving bool
}

// Init checks config, and puts q in the RESET state. It keeps the PD, the CQs and the SRQ open
// until Close or Discard. It needs no lock. The caller must call NumberRC or NumberUD next.
func (q *QP) Init(domain *PD, config provider.QPConfig, transport Transport) error {
	q.Device = domain.dev
	q.Domain = domain
	q.sendCQ, _ = config.SendCQ.(*cq)
	q.recvCQ, _ = config.RecvCQ.(*cq)
	q.srq, _ = config.SRQ.(*SRQ)
	q.limits = config.Limits
	q.signalAll = config.SignalAll
	q.kind = config.Type
	q.transport = transport

	otherProvidersSRQ := config.SRQ != nil && q.srq == nil
	if q.sendCQ == nil || q.recvCQ == nil || otherProvidersSRQ {
		return errs.Invalid("a QP needs a send and a receive CQ, and takes only soft0's queues")
	}
	if q.srq != nil {
		q.limits.RecvDepth, q.limits.RecvSGE = 0, 0
	}
	if err := checkLimits(q.limits); err != nil {
		return err
	}
	q.reset()
	return q.Device.Retain(q.dependencies()...)
}

// Discard undoes Init, for a QP that could not be finished. It needs no lock.
func (q *QP) Discard() { q.Device.Release(q.dependencies()...) }

func checkLimits(l provider.QPLimits) error {
	return errors.Join(
		errs.Within("the send depth", l.SendDepth, 0, MaxQueueDepth, DeviceName),
		errs.Within("the receive depth", l.RecvDepth, 0, MaxQueueDepth, DeviceName),
		errs.Within("the send SGE count", l.SendSGE, 0, memory.MaxSGE, DeviceName),
		errs.Within("the receive SGE count", l.RecvSGE, 0, memory.MaxSGE, DeviceName),
		errs.Within("the inline size", l.Inline, 0, MaxInline, DeviceName),
	)
}

func (q *QP) dependencies() []*Lifetime {
	if q.srq == nil {
		return []*Lifetime{&q.Domain.life, &q.sendCQ.life, &q.recvCQ.life}
	}
	return []*Lifetime{&q.Domain.life, &q.sendCQ.life, &q.recvCQ.life, &q.srq.life}
}

// Number returns the QP's number, which no other open QP of the device has.
func (q *QP) Number() uint32 { return q.number }

// Limits returns the capacities of the QP's queues.
func (q *QP) Limits() provider.QPLimits { return q.limits }

// Capabilities returns the device's capabilities, less those that the peer may lack if it runs
// another iWARP stack.
func (q *QP) Capabilities() provider.Capabilities {
	if q.ForeignPeer.Load() {
		return Capabilities &^ softOnly
	}
	return Capabilities
}

// Query returns the QP's state and attributes.
func (q *QP) Query() (provider.QPAttr, error) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if q.closed {
		return provider.QPAttr{}, net.ErrClosed
	}
	return q.Attr, nil
}

// SendEngine returns the engine of the send CQ. Any goroutine may call it.
func (q *QP) SendEngine() *engine.Engine { return q.sendCQ.engine }

// RecvEngine returns the engine of the receive CQ. Any goroutine may call it.
func (q *QP) RecvEngine() *engine.Engine { return q.recvCQ.engine }

// Awaited reports whether e's owner may be asleep until the QP has a completion. Any goroutine may
// call it.
func (q *QP) Awaited(e *engine.Engine) bool { return q.recvCQ.awaited(e) || q.sendCQ.awaited(e) }

// Closed reports whether the QP has been closed. Any goroutine may call it, but must not hold the
// Mutex.
func (q *QP) Closed() bool {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	return q.closed
}

// CheckOpen fails with net.ErrClosed if the QP has been closed.
func (q *QP) CheckOpen() error {
	if q.closed {
		return net.ErrClosed
	}
	return nil
}

// Halted reports whether the QP has been closed or is in the error state.
func (q *QP) Halted() bool { return q.closed || q.Attr.State == provider.StateError }

// Raise reports an asynchronous event about the QP.
func (q *QP) Raise(kind provider.AsyncType) {
	q.Device.raise(provider.AsyncEvent{Type: kind, QP: q.transport})
}

// Fail moves the QP to the error state, flushes its requests and halts its transport. The cause
// goes to the transport's Halt, and is nil if nothing went wrong: verbs uses the error state for an
// orderly end too. Fail does nothing to a QP that is halted already.
func (q *QP) Fail(cause error) {
	if q.Halted() {
		return
	}
	q.Attr.State = provider.StateError
	q.Flush()
	q.halt(cause)
	if q.srq != nil {
		q.Raise(provider.AsyncLastWQEReached)
	}
}

// MoveToError does what a Modify to the error state does: it flushes the QP and halts its
// transport, with no cause to report.
func (q *QP) MoveToError() { q.Fail(nil) }

// FailIfOverrun fails the QP if a CQ has dropped one of its completions. The transport calls it
// at the end of Advance, where no request is half handled.
func (q *QP) FailIfOverrun() {
	if q.overrun {
		q.failForOverrun()
	}
}

func (q *QP) failForOverrun() {
	if q.Attr.State != provider.StateError {
		q.Raise(provider.AsyncQPFatal)
		q.Fail(errOverrun)
	}
}

// Flush completes all of the QP's requests with an error. Receives that are still on an SRQ stay
// there.
func (q *QP) Flush() {
	q.FlushSends()
	q.flushReceives()
}

func (q *QP) halt(cause error) {
	q.transport.Halt(cause)
	if q.srq != nil {
		q.srq.stopWaiting(q)
	}
}

// reset forgets all requests, and gives them no completions. The queues get new slot counters, so
// that polling the entries which are still in a CQ changes only the old counters.
func (q *QP) reset() {
	if q.receiving && q.srq != nil {
		q.srq.putBack(&q.current)
	}
	q.Attr = provider.QPAttr{PathMTU: MTU}
	q.overrun = false
	q.ForeignPeer.Store(false)

	q.Sends = fifo.Queue[Send]{}
	q.Inline.Clear()
	q.usedSendSlots = new(atomic.Int32)
	q.unsignalled = 0

	q.receives = receiveQueue{depth: q.limits.RecvDepth, maxSGE: q.limits.RecvSGE, usedSlots: new(atomic.Int32)}
	q.receiving = false
}

// Close ends the QP's traffic, and drops its requests with no completions.
func (q *QP) Close() error {
	if first, err := q.markClosed(); !first {
		return err
	}
	if q.srq != nil {
		q.srq.wake() // The reset may have put a receive back.
	}
	q.Device.freeNumber(q.number)
	q.Device.retract(provider.AsyncEvent{QP: q.transport})
	q.Device.Release(q.dependencies()...)
	return nil
}

// markClosed is the part of Close that needs the lock. It reports true if this call closed the QP.
func (q *QP) markClosed() (first bool, err error) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if q.closed {
		return false, nil
	}
	if err := q.transport.CheckClose(); err != nil {
		return false, err
	}
	q.closed = true
	q.halt(nil)
	q.reset()
	q.transport.CloseSockets()
	return true, nil
}
