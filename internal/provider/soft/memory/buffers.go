//go:build linux

package memory

import "github.com/rdmaloop/rdmaloop/internal/provider"

// MaxSGE is how many buffers one work request can have.
const MaxSGE = 8

// Buffers is a work request's scatter or gather list. Offsets count through its buffers as if they
// were one.
type Buffers struct {
	count int
	// Size is the sum of the buffers' lengths.
	Size uint64
	sges [MaxSGE]provider.SGE
}

// Add appends a buffer. The list must have fewer than MaxSGE.
func (l *Buffers) Add(sge provider.SGE) {
	l.sges[l.count] = sge
	l.count++
	l.Size += uint64(sge.Length)
}

// Reset empties the list.
func (l *Buffers) Reset() {
	l.count = 0
	l.Size = 0
}

// SGEs returns the buffers. The slice points into l.
func (l *Buffers) SGEs() []provider.SGE { return l.sges[:l.count] }

// Piece returns as much of the size bytes at offset as lies in one buffer. The offset must be less
// than l.Size.
func (l *Buffers) Piece(offset uint64, size int) provider.SGE {
	i := 0
	for offset >= uint64(l.sges[i].Length) {
		offset -= uint64(l.sges[i].Length)
		i++
	}
	sge := l.sges[i]
	return provider.SGE{Addr: sge.Addr + offset, Length: min(sge.Length-uint32(offset), uint32(size)), LKey: sge.LKey}
}

// Allowed reports whether every buffer that is not empty is registered in d with the rights in
// need.
func (l *Buffers) Allowed(d *Domain, need provider.Access) bool {
	for _, sge := range l.sges[:l.count] {
		if _, err := d.find(sge, need); err != nil && sge.Length > 0 {
			return false
		}
	}
	return true
}

// Scatter copies data into the buffers at offset, and returns the status for the request's
// completion.
func (l *Buffers) Scatter(d *Domain, offset uint64, data []byte) provider.Status {
	if offset+uint64(len(data)) > l.Size {
		return provider.StatusLocalLength
	}
	for len(data) > 0 {
		mem, region, err := d.Borrow(l.Piece(offset, len(data)), provider.AccessLocalWrite)
		if err != nil {
			return provider.StatusLocalProtection
		}
		copied := Copy(mem, data)
		region.Return()
		if !copied {
			return provider.StatusLocalProtection
		}
		data = data[len(mem):]
		offset += uint64(len(mem))
	}
	return provider.StatusSuccess
}
