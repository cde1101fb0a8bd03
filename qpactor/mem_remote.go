package qpactor

import (
	"errors"
	"fmt"
	"math"

	"github.com/rdmaloop/rdmaloop/internal/wire"
)

// RemoteSize is the length of an encoded [Remote]: 24 bytes.
const RemoteSize = wire.DescriptorSize

// Remote describes a region to the peers that READ, WRITE or use atomics on it. Get one from
// [Region.Remote] or [Region.RemoteOn], and send it with [Remote.MarshalBinary]. For a peer that
// has its own encoding, fill one in by hand.
type Remote struct {
	// Addr is the address of the first byte as the region's device knows it, which need not be a
	// virtual address. Length is the number of bytes.
	Addr, Length uint64
	// Key is the region's remote key.
	Key uint32
	// Rights is what the region allows. An operation is checked against Rights and Length before it
	// is sent, because a failure of the peer's own check would end the connection.
	Rights Rights
}

// ambiguousAddr, with a Length of 0, marks what Region.Remote returns for a region that has no
// single descriptor. The mark survives encoding, so that a peer's operation can name the mistake
// too.
const ambiguousAddr = math.MaxUint64

var errAmbiguousRemote = errors.New("the descriptor is from Region.Remote, but a region from qpactor.Register " +
	"has one for each loop and device; its owner must call region.RemoteOn(conn.Memory())")

func (r Remote) isAmbiguous() bool { return r.Addr == ambiguousAddr && r.Length == 0 }

// AppendBinary appends the descriptor's [RemoteSize] bytes to b. It returns an error only if r is
// from [Region.Remote] of a region that needs [Region.RemoteOn]. Even then it appends the bytes,
// and a peer that uses them gets the same advice.
func (r Remote) AppendBinary(b []byte) ([]byte, error) {
	b = wire.Descriptor{Rights: uint8(r.Rights), Key: r.Key, Addr: r.Addr, Length: r.Length}.Append(b)
	if r.isAmbiguous() {
		return b, errAmbiguousRemote
	}
	return b, nil
}

// MarshalBinary returns the descriptor's [RemoteSize] bytes. It returns an error only if r is from
// [Region.Remote] of a region that needs [Region.RemoteOn].
func (r Remote) MarshalBinary() ([]byte, error) { return r.AppendBinary(nil) }

// UnmarshalBinary decodes a descriptor from b, which must have exactly [RemoteSize] bytes.
func (r *Remote) UnmarshalBinary(b []byte) error {
	d, err := wire.ParseDescriptor(b)
	if err != nil {
		return err
	}
	*r = Remote{Addr: d.Addr, Length: d.Length, Key: d.Key, Rights: Rights(d.Rights)}
	return nil
}

// Slice describes the part of the region that starts at offset and has length bytes. The second
// argument is a length, whereas that of [Buffer.Slice] is an end. The key of the result still opens
// the whole region.
//
// A descriptor usually comes from a peer, so Slice does not panic if the part is out of range. It
// returns [ErrOutOfBounds].
func (r Remote) Slice(offset, length uint64) (Remote, error) {
	if r.isAmbiguous() {
		return Remote{}, fmt.Errorf("%w: %w", ErrOutOfBounds, errAmbiguousRemote)
	}
	if !r.contains(offset, length) {
		return Remote{}, fmt.Errorf("%w; Remote.Slice takes an offset and a length", r.boundsError(offset, length))
	}
	r.Addr += offset
	r.Length = length
	return r, nil
}

// check returns an error unless r allows an operation that needs a right on length bytes at offset.
func (r Remote) check(need Rights, offset uint64, length int) error {
	switch {
	case r.isAmbiguous():
		return fmt.Errorf("%w: %w", ErrNoRight, errAmbiguousRemote)
	case r.Rights&need == 0:
		return ErrNoRight
	case !r.contains(offset, uint64(length)):
		return r.boundsError(offset, uint64(length))
	}
	return nil
}

// contains reports whether length bytes at offset lie within the region. A region that runs past
// the end of the address space contains nothing.
func (r Remote) contains(offset, length uint64) bool {
	wraps := r.Addr+r.Length < r.Addr
	return !wraps && offset <= r.Length && length <= r.Length-offset
}

func (r Remote) boundsError(offset, length uint64) error {
	return fmt.Errorf("%d bytes at offset %d are %w of %d bytes", length, offset, ErrOutOfBounds, r.Length)
}
