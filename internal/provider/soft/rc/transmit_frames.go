//go:build linux

package rc

import (
	"math"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

const (
	// maxPayload is the most payload that fits both an FPDU and one TCP segment on loopback.
	maxPayload = 65408
	// minPayload is the least that a frame may carry, however small TCP's segments are.
	minPayload = 128
	// sinkSTag stands for every READ's destination, so that no real key or address leaves the
	// process.
	sinkSTag = 1

	// A write that would start with more than leadThreshold bytes of payload starts with a segment
	// of leadSize instead. Behind just one header, the kernel would copy a page-aligned payload to
	// 20 bytes past the start of a page, and at that distance AMD's string copy is many times
	// slower.
	leadThreshold = 4096
	leadSize      = 128
)

// response is what this side owes the peer for a READ or an atomic.
type response struct {
	read     iwarp.ReadRequest
	atomic   iwarp.AtomicResponse
	isAtomic bool
	// listSize is 0 unless the response is for a READ of blocks. The list then has that many bytes
	// in the stream's blockLists, and only the Size of read is set.
	listSize uint16
}

// chooseSegmentSize returns the most payload for a frame. A peer that runs another iWARP stack gets
// frames that fit in one TCP segment.
func (s *stream) chooseSegmentSize() int {
	if s.terms.SoftPeer {
		return maxPayload
	}
	mss, err := s.socket.maxSegment()
	if err != nil {
		return maxPayload
	}
	// A multiple of 4 needs no padding.
	size := max(mss-iwarp.MaxOverhead, minPayload) &^ 3
	return min(size, maxPayload)
}

// frameNext adds the next segment to b. When both requests and responses wait, they alternate
// message by message.
func (s *stream) frameNext(b *memory.Burst) {
	if s.offset == 0 {
		if s.rtrDue {
			s.rtrDue = false
			s.frameShort(b, &iwarp.Header{Opcode: iwarp.OpWrite, STag: sinkSTag}, nil)
			return
		}
		requestIsDue := s.responding && s.canFrameRequest()
		s.responding = s.responses.Len() > 0 && !requestIsDue
	}
	if s.responding {
		s.frameResponse(b)
	} else {
		s.frameRequest(b, s.qp.Sends.At(s.framed))
	}
}

// frameShort adds a whole message that fits in one small segment.
func (s *stream) frameShort(b *memory.Burst, h *iwarp.Header, body []byte) {
	h.Last = true
	s.outgoing.Number(h)
	start := len(b.Staged)
	frame := append(h.Append(b.Staged, len(body)), body...)
	b.Staged = iwarp.AppendTrailer(frame, start, s.terms.CRC)
}

// frameData adds the next segment of a message. The payload comes from inline if that is not nil,
// and otherwise from source, whose regions must grant the rights in need. In both cases source.Size
// is the message's size. It reports whether the message is now wholly framed, and whether its
// memory was still there.
func (s *stream) frameData(
	b *memory.Burst, h *iwarp.Header, source *memory.Buffers, inline []byte, need provider.Access,
) (whole, ok bool) {
	size := int(min(source.Size-s.offset, uint64(s.segmentSize)))
	if b.Size() == 0 && size > leadThreshold && s.terms.SoftPeer {
		size = leadSize
	}
	h.Offset += s.offset
	h.Last = s.offset+uint64(size) == source.Size
	s.outgoing.Number(h)

	start := len(b.Staged)
	b.Staged = h.Append(b.Staged, size)
	if inline != nil {
		b.Staged = append(b.Staged, inline[s.offset:][:size]...)
	} else {
		// A CRC must cover a copy, because the peer may READ memory that is changing.
		mustCopy := s.terms.CRC
		if !b.Gather(&s.qp.Domain.Memory, source, s.offset, size, need, mustCopy, start) {
			return false, false
		}
	}
	b.Staged = iwarp.AppendTrailer(b.Staged, start, s.terms.CRC)

	s.offset += uint64(size)
	if h.Last {
		s.offset = 0
	}
	return h.Last, true
}

// frameResponse adds the next segment of the oldest response.
func (s *stream) frameResponse(b *memory.Burst) {
	r := s.responses.At(0)
	if r.isAtomic {
		var body [iwarp.MaxBodySize]byte
		s.frameShort(b, &iwarp.Header{Opcode: iwarp.OpAtomicResponse}, r.atomic.Append(body[:0]))
		s.responses.Drop()
		return
	}
	if r.listSize > 0 {
		s.regionLost = !s.frameBlocksResponse(b, r)
		s.responses.Drop()
		return
	}
	var source memory.Buffers
	source.Add(readSource(r.read))
	h := iwarp.Header{Opcode: iwarp.OpReadResponse, STag: r.read.SinkSTag, Offset: r.read.SinkOffset}
	var noInline []byte
	whole, ok := s.frameData(b, &h, &source, noInline, provider.AccessRemoteRead)
	s.regionLost = !ok
	if whole {
		s.responses.Drop()
	}
}

// readSource returns the memory of this side that the peer's READ names.
func readSource(r iwarp.ReadRequest) provider.SGE {
	return provider.SGE{Addr: r.SourceOffset, Length: r.Size, LKey: r.SourceSTag}
}

// frameRequest adds the next segment of w. If w has a bad key, address or length, it adds nothing
// and sets w.Status.
func (s *stream) frameRequest(b *memory.Burst, w *base.Send) {
	starting := s.offset == 0
	if starting && !w.IsInline() {
		w.Status = s.qp.CheckBuffers(w, base.MaxMessageSize)
		if w.Status != provider.StatusSuccess {
			return
		}
	}
	if w.Opcode.AwaitsAnswer() {
		s.frameReadOrAtomic(b, w)
		s.outstanding++
		s.framed++
		return
	}
	// Immediate data is a message of its own. It goes before a SEND, and after a WRITE.
	if starting && w.Opcode == provider.OpSendImmediate {
		s.frameImmediate(b, w)
	}
	whole, ok := s.frameSendOrWrite(b, w)
	if !ok {
		w.Status = provider.StatusLocalProtection
		s.regionLost = true
	}
	if !whole {
		return
	}
	if w.IsInline() {
		s.qp.Inline.Drop(int(w.Buffers.Size))
	}
	if w.Opcode == provider.OpWriteImmediate {
		s.frameImmediate(b, w)
	}
	s.framed++
}

// frameSendOrWrite adds the next segment of w's payload, and has the results of frameData.
func (s *stream) frameSendOrWrite(b *memory.Burst, w *base.Send) (whole, ok bool) {
	if w.MovesBlocks() {
		ok = s.frameBlocks(b, w)
		return ok, ok
	}
	var inline []byte
	if w.IsInline() {
		inline = s.qp.Inline.Bytes()
	}
	var h iwarp.Header
	setDataHeader(&h, w)
	return s.frameData(b, &h, &w.Buffers, inline, memory.LocalRead)
}

func isWrite(op provider.Opcode) bool {
	return op == provider.OpWrite || op == provider.OpWriteImmediate
}

// setDataHeader makes h, which is zero, the header with which the payload of a SEND or a WRITE
// starts. A header that was returned would be copied, and the copy would stall on its fresh stores.
func setDataHeader(h *iwarp.Header, w *base.Send) {
	if isWrite(w.Opcode) {
		h.Opcode = iwarp.OpWrite
		h.STag = w.RemoteKey
		h.Offset = w.RemoteAddr
		return
	}
	h.Opcode = iwarp.OpSend
	if w.Flags&provider.SendSolicited != 0 {
		h.Opcode = iwarp.OpSendSolicited
	}
	if w.Opcode == provider.OpSendInvalidate {
		// RDMAP numbers each form of Send just before its form with invalidate.
		h.Opcode++
		h.STag = w.RemoteKey
	}
}

func (s *stream) frameImmediate(b *memory.Burst, w *base.Send) {
	h := iwarp.Header{Opcode: iwarp.OpImmediate}
	if w.Flags&provider.SendSolicited != 0 {
		h.Opcode = iwarp.OpImmediateSolicited
	}
	immediate := iwarp.Immediate{Value: w.Immediate, ForNextSend: w.Opcode == provider.OpSendImmediate}
	var body [iwarp.MaxBodySize]byte
	s.frameShort(b, &h, immediate.Append(body[:0]))
}

// frameReadOrAtomic adds the request that starts a READ or an atomic.
func (s *stream) frameReadOrAtomic(b *memory.Burst, w *base.Send) {
	if w.MovesBlocks() {
		// A READ sends none of this side's memory, so it cannot fail.
		_ = s.frameBlocks(b, w)
		return
	}
	var body [iwarp.MaxBodySize]byte
	if w.Opcode == provider.OpRead {
		r := iwarp.ReadRequest{
			SinkSTag:     sinkSTag,
			Size:         uint32(w.Buffers.Size),
			SourceSTag:   w.RemoteKey,
			SourceOffset: w.RemoteAddr,
		}
		s.frameShort(b, &iwarp.Header{Opcode: iwarp.OpReadRequest}, r.Append(body[:0]))
		return
	}
	r := iwarp.AtomicRequest{
		Op: iwarp.FetchAdd,
		// The ID is the value that s.answered will have when the response is due.
		ID:          s.answered + uint32(s.outstanding),
		STag:        w.RemoteKey,
		Offset:      w.RemoteAddr,
		Data:        w.CompareAdd,
		CompareMask: math.MaxUint64,
	}
	if w.Opcode == provider.OpCompareSwap {
		r.Op = iwarp.CompareSwap
		r.Data = w.Swap
		r.DataMask = math.MaxUint64
		r.Compare = w.CompareAdd
	}
	s.frameShort(b, &iwarp.Header{Opcode: iwarp.OpAtomicRequest}, r.Append(body[:0]))
}
