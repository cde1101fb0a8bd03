//go:build linux

package rc

import (
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

// This file moves many small blocks of the peer's memory with one frame each way. A READ of blocks
// counts as one READ, and is answered by an ordinary Read Response that holds all their bytes.

// MovesBlocks reports whether the QP is connected to a peer that takes lists of blocks. Any
// goroutine may call it.
func (q *QP) MovesBlocks() bool {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	return q.stream != nil && q.stream.terms.Blocks
}

// frameBlocks adds the one frame of w, a request with SendBlocks. It reports false if the bytes of
// a WRITE are gone.
func (s *stream) frameBlocks(b *memory.Burst, w *base.Send) (ok bool) {
	h := iwarp.Header{Opcode: iwarp.OpReadBlocks, Last: true}
	dataSize := 0
	if w.Opcode == provider.OpWrite {
		h.Opcode = iwarp.OpWriteBlocks
		dataSize = int(w.Buffers.Size)
	}
	s.outgoing.Number(&h)
	listSize := iwarp.BlockListSize(int(w.Count) - 1)
	start := len(b.Staged)
	b.Staged = h.Append(b.Staged, listSize+dataSize)
	b.Staged = append(b.Staged, s.qp.Inline.Bytes()[:listSize]...)
	s.qp.Inline.Drop(listSize)
	// With a copy, the whole of a write is in one piece.
	const mustCopy = true
	if !b.Gather(&s.qp.Domain.Memory, &w.Buffers, 0, dataSize, memory.LocalRead, mustCopy, start) {
		return false
	}
	b.Staged = iwarp.AppendTrailer(b.Staged, start, s.terms.CRC)
	return true
}

// executeBlocks places the blocks of the peer's WRITE, or queues the response to its READ.
func (s *stream) executeBlocks(segment *iwarp.Segment) error {
	if !s.terms.Blocks {
		return iwarp.FaultOpcode
	}
	list, size, err := segment.Blocks()
	if err != nil {
		return err
	}
	if segment.Opcode == iwarp.OpWriteBlocks {
		return s.placeBlocks(list, segment.Payload[len(list):])
	}
	switch {
	case s.responses.Len() >= int(s.terms.IRD):
		return iwarp.FaultStream
	case s.qp.Attr.Access&provider.AccessRemoteRead == 0:
		return iwarp.FaultAccess
	}
	// This is only a check. The memory is borrowed when the response is framed.
	if err := s.qp.Domain.Memory.CheckBlocks(list, provider.AccessRemoteRead); err != nil {
		return err
	}
	s.blockLists.Add(list)
	r := s.responses.Add()
	r.read.Size = uint32(size)
	r.listSize = uint16(len(list))
	return nil
}

func (s *stream) placeBlocks(list iwarp.BlockList, data []byte) error {
	if s.qp.Attr.Access&provider.AccessRemoteWrite == 0 {
		return iwarp.FaultTaggedSTag
	}
	err := s.qp.Domain.Memory.VisitBlocks(list, provider.AccessRemoteWrite, func(block []byte) {
		data = data[copy(block, data):]
	})
	if err != nil {
		return asWriteFault(err)
	}
	return nil
}

// frameBlocksResponse adds the response r to a READ of blocks. It reports false if a block is gone.
func (s *stream) frameBlocksResponse(b *memory.Burst, r *response) (ok bool) {
	h := iwarp.Header{Opcode: iwarp.OpReadResponse, STag: sinkSTag, Last: true}
	frame := h.Append(b.Staged, int(r.read.Size))
	list := s.blockLists.Bytes()[:r.listSize]
	err := s.qp.Domain.Memory.VisitBlocks(list, provider.AccessRemoteRead, func(block []byte) {
		frame = append(frame, block...)
	})
	if err != nil {
		return false
	}
	s.blockLists.Drop(len(list))
	b.Staged = iwarp.AppendTrailer(frame, len(b.Staged), s.terms.CRC)
	return true
}
