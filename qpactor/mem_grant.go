package qpactor

import (
	"fmt"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/memory"
)

// Grant makes a region of just the bytes of b, which can be any Buffer. The grant's key opens those
// bytes to the peers of m, with the given rights, and opens nothing else of b's region or pool. The
// caller must close the grant, which ends that access and leaves b as it was. Any goroutine may
// call Grant.
//
// The grant keeps b in use until the grant's own [Region.Done] is closed. If b is pooled, it is not
// reused before then, even after Release. If b is part of a region, that region's Done waits too.
// The grant's Bytes stay valid even if b is released or its region is closed.
//
// With no rights, a grant does nothing but keep b in use. It then needs no device, so the zero
// Memory will do. The parts of any grant are sent, written from and read into in place wherever b
// would be.
//
// On the embedded provider a grant is cheap, and does not count against the memory limit. A kernel
// device pins the pages again, which counts against the limit, and both Grant and Close then make
// system calls.
func (m Memory) Grant(b Buffer, rights Rights) (*Region, error) {
	r, err := m.grant(b, rights)
	if err != nil {
		return nil, fmt.Errorf("grant %d bytes: %w", b.Len(), err)
	}
	return r, nil
}

func (m Memory) grant(b Buffer, rights Rights) (*Region, error) {
	if err := b.checkWritable(); err != nil && rights&(AllowWrite|AllowAtomic) != 0 {
		return nil, err
	}
	if !b.hold() {
		return nil, ErrReleased
	}
	r := &Region{size: b.length, onDevice: b.deviceRange(), rights: rights, origin: grantOrigin(&b), source: b}
	if r.onDevice == nil {
		r.mem = b.bytes()
	}
	if rights == 0 || b.Len() == 0 {
		// A peer can reach no byte, so there is nothing to register.
		r.remote.Rights = rights & remoteRights
		return r, nil
	}
	return m.registerNew(r)
}

// grantOrigin returns the origin of a grant of b.
func grantOrigin(b *Buffer) memory.Origin {
	if b.ordinary || (b.region != nil && b.region.origin == memory.UnvettedGrant) {
		return memory.UnvettedGrant
	}
	return memory.VettedGrant
}
