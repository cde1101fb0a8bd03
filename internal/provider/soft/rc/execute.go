//go:build linux

package rc

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

// execute carries out a segment of one of the peer's requests. If the segment needs a receive and
// there is none, it does nothing and returns errNoReceive. Any other error ends the connection.
func (s *stream) execute(segment *iwarp.Segment) error {
	switch segment.Opcode {
	case iwarp.OpSend, iwarp.OpSendSolicited:
		return s.placeSend(segment)
	case iwarp.OpWrite:
		return s.placeWrite(segment)
	case iwarp.OpImmediate, iwarp.OpImmediateSolicited:
		return s.takeImmediate(segment.Immediate())
	case iwarp.OpReadRequest, iwarp.OpAtomicRequest:
		return s.queueResponse(segment)
	case iwarp.OpReadBlocks, iwarp.OpWriteBlocks:
		return s.executeBlocks(segment)
	default:
		// Only the Sends with invalidate are left, and no key here can be invalidated.
		return iwarp.FaultInvalidate
	}
}

// placeSend copies a segment of a SEND into its receive, and completes the receive if the segment
// is the SEND's last.
func (s *stream) placeSend(segment *iwarp.Segment) error {
	q := s.qp
	if !q.TakeReceive() {
		return errNoReceive
	}
	size := segment.Offset + uint64(len(segment.Payload))
	status := provider.StatusLocalLength
	if size <= base.MaxMessageSize {
		status = q.FillReceive(segment.Offset, segment.Payload)
	}
	if status != provider.StatusSuccess {
		q.CompleteReceive(&provider.Completion{Status: status})
		if status == provider.StatusLocalLength {
			return iwarp.FaultTooLong
		}
		return errBadRequest
	}
	if segment.Last {
		c := provider.Completion{Opcode: provider.CompletedRecv, Length: uint32(size)}
		if s.hasImmediate {
			c.Flags = provider.WithImmediate
			c.Immediate = s.immediate
			s.hasImmediate = false
		}
		q.CompleteReceive(&c)
	}
	return nil
}

// placeWrite copies a segment of a WRITE to the memory that it names.
func (s *stream) placeWrite(segment *iwarp.Segment) error {
	if !s.midWrite {
		s.writeSize = 0
	}
	size := uint32(len(segment.Payload))
	s.writeSize += size
	s.midWrite = !segment.Last
	if size == 0 {
		return nil
	}
	target := provider.SGE{Addr: segment.Offset, Length: size, LKey: segment.STag}
	mem, region, err := s.borrowForPeer(target, provider.AccessRemoteWrite)
	if err != nil {
		return asWriteFault(err)
	}
	defer region.Return()
	if !memory.Copy(mem, segment.Payload) {
		return asWriteFault(memory.ErrGone)
	}
	return nil
}

// asWriteFault turns a failure to reach a WRITE's memory into the fault that DDP has for it.
func asWriteFault(err error) error {
	switch {
	case errors.Is(err, memory.ErrGone):
		return fmt.Errorf("%w: %w", iwarp.FaultTaggedSTag, memory.ErrGone)
	case errors.Is(err, iwarp.FaultBounds):
		return iwarp.FaultTaggedBounds
	}
	return iwarp.FaultTaggedSTag
}

// borrowForPeer returns the memory that the peer names, and its region, which stays registered
// until the caller calls Return. Both the QP and the region must grant the rights in need.
func (s *stream) borrowForPeer(target provider.SGE, need provider.Access) ([]byte, *memory.Region, error) {
	if s.qp.Attr.Access&need == 0 {
		return nil, nil, iwarp.FaultAccess
	}
	return s.qp.Domain.Memory.Borrow(target, need)
}

// takeImmediate keeps immediate data for the SEND that follows it, or else completes a receive for
// the WRITE that came before it.
func (s *stream) takeImmediate(immediate iwarp.Immediate) error {
	if s.hasImmediate {
		return iwarp.FaultOpcode
	}
	if immediate.ForNextSend && s.terms.SoftPeer {
		s.immediate = immediate.Value
		s.hasImmediate = true
		return nil
	}
	if !s.qp.TakeReceive() {
		return errNoReceive
	}
	s.qp.CompleteReceive(&provider.Completion{
		Opcode:    provider.CompletedWriteImmediate,
		Length:    s.writeSize,
		Flags:     provider.WithImmediate,
		Immediate: immediate.Value,
	})
	s.writeSize = 0
	return nil
}

// queueResponse checks the peer's READ or applies its atomic, and queues the response.
func (s *stream) queueResponse(segment *iwarp.Segment) error {
	if s.responses.Len() >= int(s.terms.IRD) {
		return iwarp.FaultStream
	}
	if segment.Opcode == iwarp.OpAtomicRequest {
		result, err := s.applyAtomic(segment.AtomicRequest())
		if err != nil {
			return err
		}
		s.responses.Push(response{atomic: result, isAtomic: true})
		return nil
	}
	read := segment.ReadRequest()
	if read.Size > 0 {
		// This is only a check. The memory is borrowed again as each segment is framed.
		_, region, err := s.borrowForPeer(readSource(read), provider.AccessRemoteRead)
		if err != nil {
			return err
		}
		region.Return()
	}
	s.responses.Push(response{read: read})
	return nil
}

func (s *stream) applyAtomic(r iwarp.AtomicRequest) (iwarp.AtomicResponse, error) {
	switch {
	case r.Op != iwarp.FetchAdd && r.Op != iwarp.CompareSwap:
		return iwarp.AtomicResponse{}, iwarp.FaultOpcode
	case r.Offset%base.AtomicSize != 0:
		return iwarp.AtomicResponse{}, iwarp.FaultStream
	}
	target := provider.SGE{Addr: r.Offset, Length: base.AtomicSize, LKey: r.STag}
	mem, region, err := s.borrowForPeer(target, provider.AccessRemoteAtomic)
	if err != nil {
		return iwarp.AtomicResponse{}, err
	}
	defer region.Return()
	old, ok := memory.UpdateWord(mem, r.Apply)
	if !ok {
		return iwarp.AtomicResponse{}, fmt.Errorf("%w: %w", iwarp.FaultSTag, memory.ErrGone)
	}
	return iwarp.AtomicResponse{ID: r.ID, Original: old}, nil
}

// placeResponse copies a segment of a response into the buffers of the oldest unanswered request.
// It fails unless the segment is just what that request needs next.
func (s *stream) placeResponse(segment *iwarp.Segment) error {
	if s.abandoned {
		// abandonSends has flushed the request already.
		return nil
	}
	w := s.oldestUnanswered()
	isAtomic := segment.Opcode == iwarp.OpAtomicResponse
	if w == nil || w.Opcode.IsAtomic() != isAtomic {
		return iwarp.FaultOpcode
	}
	data := segment.Payload
	var original [base.AtomicSize]byte
	if isAtomic {
		r := segment.AtomicResponse()
		if r.ID != s.answered {
			w.Status = provider.StatusBadResponse
			return iwarp.FaultMalformed
		}
		data = binary.NativeEndian.AppendUint64(original[:0], r.Original)
	} else if err := s.checkReadResponse(segment, w.Buffers.Size); err != nil {
		w.Status = provider.StatusBadResponse
		return err
	}
	w.Status = w.Buffers.Scatter(&s.qp.Domain.Memory, s.responseOffset, data)
	if w.Status != provider.StatusSuccess {
		return errBadRequest
	}
	s.responseOffset += uint64(len(data))
	if segment.Last {
		w.Answered = true
		s.responseOffset = 0
		s.answered++
		s.outstanding--
		s.completeWritten()
	}
	return nil
}

// checkReadResponse fails unless segment continues the response to a READ of size bytes.
func (s *stream) checkReadResponse(segment *iwarp.Segment, size uint64) error {
	end := s.responseOffset + uint64(len(segment.Payload))
	switch {
	case segment.STag != sinkSTag:
		return iwarp.FaultTaggedSTag
	case segment.Offset != s.responseOffset, end > size, segment.Last && end < size:
		return iwarp.FaultTaggedBounds
	}
	return nil
}

// oldestUnanswered returns the READ or atomic that the next response must answer, or nil.
func (s *stream) oldestUnanswered() *base.Send {
	for i := range s.framed {
		if w := s.qp.Sends.At(i); w.AwaitsResponse() {
			return w
		}
	}
	return nil
}
