package qpactor

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/ahcache"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/flow"
)

// This file takes the user's datagrams, on any goroutine. A datagram either goes straight into the
// device's batch (ud_post.go), or waits in the outbox for the reactor's flush (ud_flush.go).

// Send sends a copy of data as one datagram. It never waits, not even for the path to a new peer.
// More than [Endpoint.MTU] bytes give [ErrTooLarge].
//
// Once EndpointConfig.HighWater bytes are queued, Send gives [ErrWouldBlock], and OnWritable says
// when to try again. An endpoint that is ending gives [net.ErrClosed].
//
// A send that the endpoint's own OnDatagram makes is a reply, and replies are accepted until four
// times HighWater of them are queued. In return, OnDatagram gets no further datagram while the
// queued replies exceed HighWater.
func (e *Endpoint) Send(to Peer, data []byte) error {
	return e.sendCopy(dontWait, &to, data, sendExtra{})
}

// SendContext sends a copy of data as one datagram. Where [Endpoint.Send] would give
// [ErrWouldBlock], it waits for room instead, and waiting senders are served in order. If ctx ends
// first, nothing has been sent. A callback on an inline loop cannot wait, and gets an error where
// it would have to.
func (e *Endpoint) SendContext(ctx context.Context, to Peer, data []byte) error {
	return e.sendCopy(ctx, &to, data, sendExtra{})
}

// SendImmediate sends a copy of data as one datagram, with 32 bits of immediate data that the peer
// finds in Datagram.Immediate. It never waits, and fails in the same ways as [Endpoint.Send].
func (e *Endpoint) SendImmediate(to Peer, data []byte, immediate uint32) error {
	return e.sendCopy(dontWait, &to, data, withImmediate(immediate))
}

// SendImmediateContext sends a copy of data as one datagram, with 32 bits of immediate data. It
// waits for room in the same way as [Endpoint.SendContext].
func (e *Endpoint) SendImmediateContext(ctx context.Context, to Peer, data []byte, immediate uint32) error {
	return e.sendCopy(ctx, &to, data, withImmediate(immediate))
}

// SendBuffer sends b as one datagram, and never waits. It takes over a pooled buffer
// only if it succeeds. [Endpoint.SendParts] says what becomes of each kind of buffer.
func (e *Endpoint) SendBuffer(to Peer, b Buffer) error {
	return e.sendParts(dontWait, &to, []Buffer{b})
}

// SendParts sends one datagram that is gathered from parts. A single part in registered memory is
// sent in place, and several parts are copied. It never waits, and fails in the same ways as
// [Endpoint.Send].
//
// A part from [Bytes] is copied before SendParts returns. A pooled buffer is taken over, unless
// SendParts fails. A part of a [Region] stays the region's: leave its bytes unchanged until a later
// Flush has succeeded, or else until OnClose.
func (e *Endpoint) SendParts(to Peer, parts ...Buffer) error {
	return e.sendParts(dontWait, &to, parts)
}

// SendPartsContext sends one datagram that is gathered from parts, and takes over the pooled ones
// if it succeeds. It waits for room in the same way as [Endpoint.SendContext].
func (e *Endpoint) SendPartsContext(ctx context.Context, to Peer, parts ...Buffer) error {
	return e.sendParts(ctx, &to, parts)
}

func (e *Endpoint) sendCopy(ctx context.Context, to *Peer, data []byte, extra sendExtra) error {
	e.actor.Lock()
	defer e.unlockAndPush()
	claim, err := e.admitLocked(ctx, to, len(data))
	if err != nil {
		return err
	}
	d, direct := e.enqueueLocked(to, claim)
	d.extra = extra
	if len(data) <= smallMessage {
		copy(d.small[:], data)
	} else {
		buf := e.copyBuffer(len(data), e.deservesRegisteredCopyLocked())
		copy(buf.Payload(len(data)), data)
		d.adopt(buf, len(data))
	}
	e.dispatchLocked(d, direct)
	return nil
}

func (e *Endpoint) sendParts(ctx context.Context, to *Peer, parts []Buffer) error {
	size, err := sizeOf(parts)
	if err != nil {
		return sendError(*to, err)
	}
	e.actor.Lock()
	defer e.unlockAndPush()
	claim, err := e.admitLocked(ctx, to, size)
	if err != nil {
		return err
	}
	if err := e.checkDeviceDatagram(parts); err != nil {
		e.unclaimLocked(claim)
		return sendError(*to, err)
	}
	// An endpoint's requests have only one SGE, so several parts must become one.
	copying := copyOptions{allParts: len(parts) > 1, registered: e.deservesRegisteredCopyLocked()}
	var gathered content
	if !e.gather(&gathered, parts, size, copying) {
		e.unclaimLocked(claim)
		return sendError(*to, ErrReleased)
	}
	d, direct := e.enqueueLocked(to, claim)
	d.content = gathered
	e.dispatchLocked(d, direct)
	releaseAll(parts)
	return nil
}

// checkDeviceDatagram returns an error if the parts have device bytes that cannot go in place.
func (e *Endpoint) checkDeviceDatagram(parts []Buffer) error {
	switch {
	case !anyHasDeviceBytes(parts):
		return nil
	case len(parts) > 1:
		return cannotCopy("a datagram's parts are joined by a copy; send it as a datagram's only part")
	}
	return e.checkDeviceParts(parts)
}

// admitLocked checks a datagram's size and its destination, and claims room for it.
func (e *Endpoint) admitLocked(ctx context.Context, to *Peer, size int) (flow.Claim, error) {
	if err := e.room.Refusal(); err != nil {
		return flow.Claim{}, err
	}
	if mtu := e.MTU(); size > mtu {
		return flow.Claim{}, sendError(*to, e.tooLarge(size, mtu))
	}
	if err := e.checkPeer(to); err != nil {
		return flow.Claim{}, sendError(*to, err)
	}
	claim, err := e.claimLocked(ctx, size)
	if err == nil {
		return claim, nil
	}
	if wait, ok := errors.AsType[waitError](err); ok {
		err = sendError(*to, wait.error)
	}
	return claim, err
}

func (e *Endpoint) tooLarge(size, mtu int) error {
	return fmt.Errorf("%w: the datagram has %d bytes, and the MTU of %s is %d; split it, or use a connection",
		ErrTooLarge, size, e.device.Info.Name, mtu)
}

func sendError(to Peer, cause error) error { return &Error{Op: "send to " + to.String(), Err: cause} }

// deservesRegisteredCopyLocked reports whether to copy a datagram that has just been admitted into
// registered memory, from which the device can send it with no second copy. That memory is scarce,
// so it is only for datagrams near the front of the outbox.
func (e *Endpoint) deservesRegisteredCopyLocked() bool { return e.room.Queued() < e.device.LinkShare }

// enqueueLocked adds a datagram to the outbox, for the caller to fill in and pass to
// dispatchLocked. direct says that the datagram need not wait for a flush: the caller is the
// reactor inside this endpoint's callback, nothing is ahead of the datagram, and its address handle
// is ready. Such a datagram is built in inFlight, which saves moving it there.
func (e *Endpoint) enqueueLocked(to *Peer, claim flow.Claim) (d *outgoingDatagram, direct bool) {
	outbox := &e.outbox
	var handle *ahcache.Entry
	mayUseBatch := e.actor.HasTurn() && e.actor.InOwnCallback()
	if mayUseBatch && e.mayPostLocked() && outbox.nextQueue() == nil && e.link.HasRoom() {
		handle = outbox.handles.Use(&to.Path)
	}
	if handle != nil && handle.AH == nil {
		// The handle is still being made. That may fail before the reactor comes to this datagram,
		// so the datagram must not keep the entry.
		outbox.handles.Release(handle)
		handle = nil
	}

	direct = handle != nil
	if direct {
		d = outbox.inFlight.Add()
	} else {
		d = outbox.queued.Add()
	}
	d.to = *to
	d.serial = outbox.accepted
	d.claim = claim
	d.handle = handle
	outbox.accepted++
	return d, direct
}

// dispatchLocked posts a datagram that enqueueLocked has added, or leaves it for the reactor's
// flush. The caller must end with unlockAndPush.
func (e *Endpoint) dispatchLocked(d *outgoingDatagram, direct bool) {
	if direct {
		if e.postDatagramLocked(d) {
			return
		}
		// The datagram must wait after all.
		e.outbox.queued.Push(*d)
		e.outbox.inFlight.DropLast()
	}
	e.markForPushLocked()
}
