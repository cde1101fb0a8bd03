//go:build linux

package soft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

// errNoReceive makes a segment wait.
var errNoReceive = errors.New("no receive is posted")

// receiver is the receiving half of a stream.
type receiver struct {
	arrivals iwarp.Sequence
	// partial is the start of a frame.
	partial spool
	landing landing
	// bulk is above zero while frames are large. Reads then stop short, so that the next payload can land.
	bulk int
	// held starts with a message that found no receive. The peer's later
	// requests keep their order behind it, while its responses pass.
	held spool
	// progress counts the segments that carried data or ended a message.
	progress uint32
	// ended says that the peer will send no more. endCause is nil if it closed in good order.
	ended    bool
	endCause error

	// writeSize is the size so far of the latest WRITE, for an immediate that may follow it.
	writeSize uint32
	midWrite  bool
	// immediate belongs to the next SEND.
	immediate    uint32
	hasImmediate bool

	// answers counts whole responses, and responseOffset the bytes of the present one.
	answers        uint32
	responseOffset uint64
}

// read takes up to a bufferful from the socket, and returns how much. Unless frames are large, that is one system call.
func (s *stream) read(scratch []byte) (total int) {
	for budget := len(scratch) - s.partial.len(); total < budget && s.open(); {
		var n, asked int
		var errno syscall.Errno
		if s.landing.left > 0 {
			n, asked, errno = s.land(scratch)
		} else {
			n, asked, errno = s.readFrames(scratch, budget-total)
		}
		if n == 0 && !transient(errno) {
			s.hungUp(errno)
		}
		total += n
		if n < asked {
			break
		}
	}
	return total
}

func (s *stream) readFrames(scratch []byte, limit int) (n, asked int, errno syscall.Errno) {
	kept := s.partial.len()
	if asked = min(limit, len(scratch)-kept); s.bulk > 0 {
		asked = min(asked, max(iwarp.FrameSize(s.partial.bytes())-kept, 0)+lookAhead)
	}
	if n, errno = rawRecv(s.sock.fd, scratch[kept:][:asked], 0); n > 0 {
		copy(scratch, s.partial.bytes())
		s.partial.clear()
		s.consume(scratch[:kept+n])
	}
	return n, asked, errno
}

// consume acts on each whole frame in data, and keeps the rest.
func (s *stream) consume(data []byte) {
	skipped := min(s.landing.trailer, len(data))
	data, s.landing.trailer = data[skipped:], s.landing.trailer-skipped
	var segment iwarp.Segment
	for frame := iwarp.NextFrame(data); frame != nil; frame = iwarp.NextFrame(data) {
		data = data[len(frame):]
		if s.bulk = max(s.bulk-1, 0); len(frame) > largePayload && !s.crc {
			s.bulk = bulkPatience
		}
		err := segment.Parse(frame, s.crc)
		if err == nil {
			err = s.arrivals.Check(&segment)
		}
		if err == nil {
			err = s.admit(&segment, frame)
		}
		if err != nil {
			s.violated(err, frame)
		}
		if !s.open() {
			return
		}
	}
	if !s.beginLanding(data) {
		s.partial.add(data)
	}
}

func (s *stream) admit(segment *iwarp.Segment, frame []byte) error {
	if segment.Last || len(segment.Payload) > 0 {
		s.progress++
	}
	s.opening.stop()
	s.silence = 0
	if s.skipRTR {
		if s.skipRTR = false; segment.Opcode == iwarp.OpSend && segment.Last && len(segment.Payload) == 0 {
			return nil
		}
	}
	switch segment.Opcode {
	case iwarp.OpTerminate:
		s.terminated(segment.Terminate())
		return nil
	case iwarp.OpReadResponse, iwarp.OpAtomicResponse:
		return s.takeResponse(segment)
	default:
	}
	if s.held.len() == 0 {
		if err := s.execute(segment); !errors.Is(err, errNoReceive) {
			return err
		}
		if s.rnrRetries == 0 {
			return iwarp.FaultNoBuffer
		}
		s.limitWait()
	}
	s.held.add(frame)
	s.q.dev.heldBytes.Add(int64(len(frame)))
	return nil
}

// limitWait gives the oldest held message the time that its RNR retries would take.
func (s *stream) limitWait() {
	if s.rnrRetries < unlimitedRetries {
		s.rnr.set(time.Duration(s.rnrRetries)*s.q.dev.timeouts.rnr, &s.q.mu, func() { s.violated(iwarp.FaultNoBuffer, nil) })
	}
}

// replay acts on held frames for as long as there are receives.
func (s *stream) replay() {
	var segment iwarp.Segment
	for moved := false; s.held.len() > 0; moved = true {
		frame := iwarp.NextFrame(s.held.bytes())
		err := segment.Parse(frame, false)
		if err == nil {
			err = s.execute(&segment)
		}
		if errors.Is(err, errNoReceive) {
			if moved {
				s.limitWait()
			}
			return
		} else if err != nil {
			s.violated(err, frame)
			return
		}
		s.rnr.stop()
		s.progress++
		s.held.drop(len(frame))
		s.q.dev.heldBytes.Add(-int64(len(frame)))
	}
}

// execute carries out a segment of one of the peer's requests.
func (s *stream) execute(segment *iwarp.Segment) error {
	switch segment.Opcode {
	case iwarp.OpSend, iwarp.OpSendSolicited:
		return s.placeSend(segment)
	case iwarp.OpWrite:
		return s.placeWrite(segment)
	case iwarp.OpImmediate, iwarp.OpImmediateSolicited:
		return s.takeImmediate(segment.Immediate())
	case iwarp.OpReadRequest, iwarp.OpAtomicRequest:
		return s.serve(segment)
	default:
		return iwarp.FaultInvalidate
	}
}

func (s *stream) placeSend(segment *iwarp.Segment) error {
	q, size := s.q, segment.Offset+uint64(len(segment.Payload))
	if !q.takeReceive() {
		return errNoReceive
	}
	result := provider.StatusLocalLength
	if size <= maxMessageSize {
		result = q.fill(segment.Offset, segment.Payload)
	}
	if result != provider.StatusSuccess {
		q.completeReceive(provider.Completion{Status: result})
		if result == provider.StatusLocalLength {
			return iwarp.FaultTooLong
		}
		return errBadRequest
	}
	if segment.Last {
		c := provider.Completion{Opcode: provider.CompletedRecv, Length: uint32(size)}
		if s.hasImmediate {
			c.Flags, c.Immediate, s.hasImmediate = provider.WithImmediate, s.immediate, false
		}
		q.completeReceive(c)
	}
	return nil
}

func (s *stream) placeWrite(segment *iwarp.Segment) error {
	if !s.midWrite {
		s.writeSize = 0
	}
	size := uint32(len(segment.Payload))
	s.writeSize, s.midWrite = s.writeSize+size, !segment.Last
	if size == 0 {
		return nil
	}
	mem, region, err := s.expose(provider.SGE{Addr: segment.Offset, Length: size, LKey: segment.STag}, provider.AccessRemoteWrite)
	if errors.Is(err, iwarp.FaultBounds) {
		return iwarp.FaultTaggedBounds
	} else if err != nil {
		return iwarp.FaultTaggedSTag
	}
	defer region.giveBack()
	if !copyUser(mem, segment.Payload) {
		return fmt.Errorf("%w: %w", iwarp.FaultTaggedSTag, errMemoryGone)
	}
	return nil
}

// expose borrows memory on the peer's behalf, which both the QP and the region must allow.
func (s *stream) expose(target provider.SGE, need provider.Access) ([]byte, *mr, error) {
	if s.q.attr.Access&need == 0 {
		return nil, nil, iwarp.FaultAccess
	}
	return s.q.pd.borrow(target, need)
}

func (s *stream) takeImmediate(immediate iwarp.Immediate) error {
	switch {
	case s.hasImmediate:
		return iwarp.FaultOpcode
	case immediate.ForNextSend && s.soft:
		s.immediate, s.hasImmediate = immediate.Value, true
	case !s.q.takeReceive():
		return errNoReceive
	default:
		s.q.completeReceive(provider.Completion{
			Opcode: provider.CompletedWriteImmediate, Length: s.writeSize, Flags: provider.WithImmediate, Immediate: immediate.Value,
		})
		s.writeSize = 0
	}
	return nil
}

// serve queues the response to a READ or an atomic.
func (s *stream) serve(segment *iwarp.Segment) (err error) {
	if s.responses.Len() >= int(s.ird) {
		return iwarp.FaultStream
	}
	r := response{isAtomic: segment.Opcode == iwarp.OpAtomicRequest}
	if r.isAtomic {
		r.atomic, err = s.applyAtomic(segment.AtomicRequest())
	} else if r.read = segment.ReadRequest(); r.read.Size > 0 {
		var region *mr
		source := provider.SGE{Addr: r.read.SourceOffset, Length: r.read.Size, LKey: r.read.SourceSTag}
		if _, region, err = s.expose(source, provider.AccessRemoteRead); err == nil {
			region.giveBack()
		}
	}
	if err == nil {
		s.responses.Push(r)
	}
	return err
}

func (s *stream) applyAtomic(r iwarp.AtomicRequest) (iwarp.AtomicResponse, error) {
	switch {
	case r.Op != iwarp.FetchAdd && r.Op != iwarp.CompareSwap:
		return iwarp.AtomicResponse{}, iwarp.FaultOpcode
	case r.Offset%atomicSize != 0:
		return iwarp.AtomicResponse{}, iwarp.FaultStream
	}
	mem, region, err := s.expose(provider.SGE{Addr: r.Offset, Length: atomicSize, LKey: r.STag}, provider.AccessRemoteAtomic)
	if err != nil {
		return iwarp.AtomicResponse{}, err
	}
	defer region.giveBack()
	old, ok := updateUser(mem, r.Apply)
	if !ok {
		return iwarp.AtomicResponse{}, fmt.Errorf("%w: %w", iwarp.FaultSTag, errMemoryGone)
	}
	return iwarp.AtomicResponse{ID: r.ID, Original: old}, nil
}

// takeResponse places a segment that must answer the oldest unanswered request.
func (s *stream) takeResponse(segment *iwarp.Segment) error {
	if s.abandoned {
		return nil
	}
	w := s.oldestQuestion()
	if w == nil || w.Opcode.IsAtomic() != (segment.Opcode == iwarp.OpAtomicResponse) {
		return iwarp.FaultOpcode
	}
	data := segment.Payload
	var original [atomicSize]byte
	var err error
	switch end := s.responseOffset + uint64(len(data)); {
	case w.Opcode.IsAtomic():
		r := segment.AtomicResponse()
		if data = binary.NativeEndian.AppendUint64(original[:0], r.Original); r.ID != s.answers {
			err = iwarp.FaultMalformed
		}
	case segment.STag != sinkSTag:
		err = iwarp.FaultTaggedSTag
	case segment.Offset != s.responseOffset || end > w.size || segment.Last && end < w.size:
		err = iwarp.FaultTaggedBounds
	}
	if err != nil {
		w.status = provider.StatusBadResponse
		return err
	}
	if w.status = w.scatter(s.q.pd, s.responseOffset, data); w.status != provider.StatusSuccess {
		return errBadRequest
	}
	if s.responseOffset += uint64(len(data)); segment.Last {
		w.answered, s.responseOffset = true, 0
		s.answers++
		s.outstanding--
		s.completeWritten()
	}
	return nil
}

func (s *stream) oldestQuestion() *send {
	for i := range s.framed {
		if w := s.q.sends.At(i); w.awaitsResponse() {
			return w
		}
	}
	return nil
}
