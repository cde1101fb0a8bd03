package qpactor

import "fmt"

// Grant makes a region of just the bytes of b, which can be any Buffer. Its key opens those bytes, with those
// rights, to the peers of m, and nothing else of b's region or pool. Closing it ends that, and leaves b as it was.
//
// It holds b until its own [Region.Done]. Until then pooled memory is not reused, even after Release, and b's
// region is in use, so its Done waits too. The grant's Bytes stay valid through either. With no rights it is only
// such a hold: it needs no device, so the zero Memory will do, and its parts are sent by a copy.
//
// On the embedded provider it is cheap, and does not count against the memory limit. A kernel device pins the pages anew,
// which counts against the memory limit and takes system calls, as Close does. Any goroutine may call it.
func (m Memory) Grant(b Buffer, rights Rights) (*Region, error) {
	r, err := m.grant(b, rights)
	if err != nil {
		return nil, fmt.Errorf("grant %d bytes: %w", b.Len(), err)
	}
	return r, nil
}

func (m Memory) grant(b Buffer, rights Rights) (*Region, error) {
	readOnly := b.checkWritable()
	if readOnly != nil && rights&(AllowWrite|AllowAtomic) != 0 {
		return nil, readOnly
	}
	if !b.hold() {
		return nil, ErrReleased
	}
	r := &Region{mem: b.data, rights: rights, source: b}
	r.readOnly.Store(readOnly != nil)
	if rights == 0 || b.Len() == 0 {
		r.remote.Rights = rights & remoteRights
		return r, nil
	}
	return m.adopt(r)
}
