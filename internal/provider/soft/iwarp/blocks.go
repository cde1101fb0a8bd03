package iwarp

import (
	"encoding/binary"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const (
	blockCountSize = 4
	blockSize      = 16
)

// BlockList is how the payload of OpReadBlocks or OpWriteBlocks starts: a count, and then each
// block's STag, length and offset.
type BlockList []byte

// BlockListSize returns the size of a list of that many blocks.
func BlockListSize(count int) int { return blockCountSize + count*blockSize }

// Encode fills l, which must have the size that BlockListSize gives for the blocks.
func (l BlockList) Encode(blocks []provider.SGE) {
	binary.BigEndian.PutUint32(l, uint32(len(blocks)))
	for i := range blocks {
		entry := l.entry(i)
		binary.BigEndian.PutUint32(entry[:], blocks[i].LKey)
		binary.BigEndian.PutUint32(entry[4:], blocks[i].Length)
		binary.BigEndian.PutUint64(entry[8:], blocks[i].Addr)
	}
}

func (l BlockList) entry(i int) *[blockSize]byte { return (*[blockSize]byte)(l[BlockListSize(i):]) }

// Len returns the number of blocks.
func (l BlockList) Len() int { return (len(l) - blockCountSize) / blockSize }

// At returns the block with index i.
func (l BlockList) At(i int) provider.SGE {
	entry := l.entry(i)
	return provider.SGE{
		LKey:   binary.BigEndian.Uint32(entry[:]),
		Length: binary.BigEndian.Uint32(entry[4:]),
		Addr:   binary.BigEndian.Uint64(entry[8:]),
	}
}

// Blocks decodes the payload of an OpReadBlocks or an OpWriteBlocks, and returns the list and the
// sum of its lengths. In an OpWriteBlocks, that many bytes follow the list. Its errors are of type
// [Fault].
func (s *Segment) Blocks() (list BlockList, size int, err error) {
	if !s.Last || s.Offset != 0 || len(s.Payload) < blockCountSize {
		return nil, 0, FaultMalformed
	}
	count := binary.BigEndian.Uint32(s.Payload)
	if count == 0 || count > provider.MaxBlocks || len(s.Payload) < BlockListSize(int(count)) {
		return nil, 0, FaultMalformed
	}
	list = s.Payload[:BlockListSize(int(count))]
	var sum, following uint64
	for i := range list.Len() {
		sum += uint64(list.At(i).Length)
	}
	if s.Opcode == OpWriteBlocks {
		following = sum
	}
	if sum > provider.MaxBlockBytes || uint64(len(s.Payload)-len(list)) != following {
		return nil, 0, FaultMalformed
	}
	return list, int(sum), nil
}
