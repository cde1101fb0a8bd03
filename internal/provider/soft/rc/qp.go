//go:build linux

package rc

import (
	"net"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
)

// QP is an RC queue pair. Any goroutine may call its methods, except for those that need the Mutex
// according to [base.Transport] and [base.QP].
type QP struct {
	base.QP
	service *Service
	// stream is nil unless the QP is connected.
	stream *stream
	// carrier holds a provider.Carrier.
	carrier atomic.Uint32
}

// NewQP makes an RC QP in the RESET state.
func (s *Service) NewQP(domain *base.PD, config provider.QPConfig) (*QP, error) {
	q := &QP{service: s}
	if err := q.Init(domain, config, q); err != nil {
		return nil, err
	}
	if err := q.NumberRC(); err != nil {
		q.Discard()
		return nil, err
	}
	return q, nil
}

// PostSends queues the requests of list up to the first that is refused, and sends what it can.
func (q *QP) PostSends(b *provider.Batch, list *provider.List) (err error) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if err := q.CheckCanSend(); err != nil {
		return err
	}
	if q.stream == nil && q.Attr.State == provider.StateRTS {
		return errs.Invalid("the QP is not connected")
	}
	for ; list.Posted < list.Count; list.Posted++ {
		wr := &b.Sends[list.First+list.Posted]
		if err = q.CheckSend(b, wr); err != nil {
			break
		}
		if wr.Opcode.AwaitsAnswer() && q.stream != nil && q.Attr.InitiatorDepth == 0 {
			err = errs.Invalid("READs and atomics need an initiator depth, and the connection agreed on 0")
			break
		}
		if wr.Flags&provider.SendBlocks != 0 && q.stream != nil && !q.stream.terms.Blocks {
			err = errs.Invalid("the peer takes no lists of blocks")
			break
		}
		// An RC request has no address handle.
		if err = q.EnqueueSend(b, wr, nil); err != nil {
			break
		}
	}
	q.Advance()
	return err
}

// PostReceives queues the receives of list up to the first that is refused, and gives them to any
// messages that were waiting for one.
func (q *QP) PostReceives(b *provider.Batch, list *provider.List) error {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if err := q.CheckCanReceive(); err != nil {
		return err
	}
	err := q.EnqueueReceives(b, list)
	q.Advance()
	return err
}

// Advance does whatever the queues and the socket now allow. Everything that changes either of
// them ends with this call.
func (q *QP) Advance() {
	if q.Halted() {
		q.Flush()
		return
	}
	if q.stream != nil {
		q.stream.advance()
	}
	q.FailIfOverrun()
}

// Halt ends the stream, if there is one, and gives its socket back to the CM id.
func (q *QP) Halt(cause error) {
	if q.stream != nil {
		q.stream.close(cause)
		q.stream = nil
	}
}

// Carrier returns what moves the connection's bytes, or what moved them last.
func (q *QP) Carrier() provider.Carrier { return provider.Carrier(q.carrier.Load()) }

func (q *QP) setCarrier(c provider.Carrier) { q.carrier.Store(uint32(c)) }

// BeginReceiving does nothing, because an RC QP receives from the moment that it is connected.
func (*QP) BeginReceiving() {}

// CheckClose returns nil, because an RC QP can be closed at any time.
func (*QP) CheckClose() error { return nil }

// CloseSockets does nothing, because Halt has given the only socket away.
func (*QP) CloseSockets() {}

// AttachMulticast fails, because groups are for UD QPs.
func (q *QP) AttachMulticast(provider.GID, uint16) error { return q.refuseMulticast() }

// DetachMulticast fails, because groups are for UD QPs.
func (q *QP) DetachMulticast(provider.GID, uint16) error { return q.refuseMulticast() }

func (q *QP) refuseMulticast() error {
	if q.Closed() {
		return net.ErrClosed
	}
	return errs.Invalid("only a UD QP can be attached to a group")
}
