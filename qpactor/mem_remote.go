package qpactor

import (
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// RemoteSize is the length of an encoded [Remote]: 24 bytes.
const RemoteSize = wire.DescriptorSize

// Remote describes a peer's region. Fill one in by hand for a peer that has its own encoding.
type Remote struct {
	// Addr is the address of the first byte, as the peer's device knows it. It need not be a virtual address.
	Addr, Length uint64
	Key          uint32
	// Rights and Length are checked locally, because the peer's own check ends the connection.
	Rights Rights
}

// AppendBinary appends the descriptor's [RemoteSize] bytes to b. It never fails.
func (r Remote) AppendBinary(b []byte) ([]byte, error) {
	return wire.Descriptor{Rights: uint8(r.Rights), Key: r.Key, Addr: r.Addr, Length: r.Length}.Append(b), nil
}

// MarshalBinary returns the descriptor's [RemoteSize] bytes. It never fails.
func (r Remote) MarshalBinary() ([]byte, error) { return r.AppendBinary(nil) }

// UnmarshalBinary reads exactly [RemoteSize] bytes.
func (r *Remote) UnmarshalBinary(b []byte) error {
	d, err := wire.ParseDescriptor(b)
	if err == nil {
		*r = Remote{Addr: d.Addr, Length: d.Length, Key: d.Key, Rights: Rights(d.Rights)}
	}
	return err
}

// Slice describes length bytes of the region from offset on, or gives
// [ErrOutOfBounds]. Its key still opens the whole region.
func (r Remote) Slice(offset, length uint64) (Remote, error) {
	if offset > r.Length || length > r.Length-offset || r.Addr+r.Length < r.Addr {
		return Remote{}, fmt.Errorf("%d bytes at offset %d are %w of %d bytes", length, offset, ErrOutOfBounds, r.Length)
	}
	r.Addr, r.Length = r.Addr+offset, length
	return r, nil
}

func (r Remote) check(need Rights, offset uint64, length int) error {
	if r.Rights&need == 0 {
		return ErrNoRight
	}
	_, err := r.Slice(offset, uint64(length))
	return err
}
