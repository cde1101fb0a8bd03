package wire

import (
	"encoding/binary"
	"fmt"
)

const (
	// DescriptorSize is the length of an encoded Descriptor.
	DescriptorSize    = 24
	descriptorVersion = 1
)

// Descriptor tells a peer where a registered region is, and how the peer may use it.
type Descriptor struct {
	// Rights is the set of operations that the region allows. This package does not interpret it.
	Rights uint8
	// Key is the region's rkey.
	Key uint32
	// Addr and Length give the region's place in its owner's address space.
	Addr, Length uint64
}

// Append appends the descriptor's bytes to b.
func (d Descriptor) Append(b []byte) []byte {
	b = append(b, descriptorVersion, d.Rights, 0, 0)
	b = binary.BigEndian.AppendUint32(b, d.Key)
	b = binary.BigEndian.AppendUint64(b, d.Addr)
	return binary.BigEndian.AppendUint64(b, d.Length)
}

// ParseDescriptor decodes b, which must hold one descriptor and nothing else.
func ParseDescriptor(b []byte) (Descriptor, error) {
	if len(b) != DescriptorSize {
		return Descriptor{}, fmt.Errorf("region descriptor of %d bytes; it has exactly %d", len(b), DescriptorSize)
	}
	if b[0] != descriptorVersion {
		return Descriptor{}, fmt.Errorf("region descriptor of version %d; this release reads version %d",
			b[0], descriptorVersion)
	}
	d := Descriptor{
		Rights: b[1],
		Key:    binary.BigEndian.Uint32(b[4:]),
		Addr:   binary.BigEndian.Uint64(b[8:]),
		Length: binary.BigEndian.Uint64(b[16:]),
	}
	if d.Addr+d.Length < d.Addr {
		return Descriptor{}, fmt.Errorf("region descriptor of %d bytes at %#x runs past the end of memory",
			d.Length, d.Addr)
	}
	return d, nil
}
