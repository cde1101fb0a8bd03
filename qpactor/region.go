package qpactor

import (
	"errors"
	"fmt"
	"sync"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Rights is what peers may do to a region.
type Rights uint8

const (
	// AllowRead lets peers READ.
	AllowRead Rights = 1 << iota
	// AllowWrite lets peers WRITE.
	AllowWrite
	// AllowAtomic lets peers use fetch-add and compare-swap.
	AllowAtomic
)

func (r Rights) access() (access verbs.Access) {
	if r&AllowRead != 0 {
		access |= verbs.AccessRemoteRead
	}
	if r&AllowWrite != 0 {
		access |= verbs.AccessRemoteWrite | verbs.AccessLocalWrite
	}
	if r&AllowAtomic != 0 {
		access |= verbs.AccessRemoteAtomic | verbs.AccessLocalWrite
	}
	return access
}

// Region is memory that peers reach without this side's handlers. Until it is
// revoked, every peer of its [Memory] that holds or guesses its key can, not
// just the one that was sent the descriptor.
type Region struct {
	device *queues.Device
	remote Remote

	mu  sync.Mutex
	mem []byte
	mr  *verbs.MR
}

// revoker is how a device that is closing revokes a region without unmapping it under its owner.
type revoker Region

func (r *revoker) Close() error { return (*Region)(r).Revoke() }

// Expose makes a region of size zeroed bytes. It outlives any connection; the caller must close it.
//
// Each call maps and registers whole pages, which count against the memory
// limit until the region is revoked. So put many small values in one region.
func (m Memory) Expose(size int, rights Rights) (*Region, error) {
	r, err := m.expose(size, rights)
	if err != nil {
		return nil, fmt.Errorf("expose %d bytes: %w", size, err)
	}
	return r, nil
}

func (m Memory) expose(size int, rights Rights) (_ *Region, err error) {
	d := m.device
	switch {
	case d == nil:
		return nil, errNoDevice
	case size <= 0 || uint64(size) > min(d.Info.MaxMRSize, 1<<56):
		return nil, fmt.Errorf("the size must be from 1 to %d", min(d.Info.MaxMRSize, 1<<56))
	case rights == 0 || rights > AllowRead|AllowWrite|AllowAtomic:
		return nil, errors.New("give one or more of AllowRead, AllowWrite and AllowAtomic")
	case rights&AllowAtomic != 0 && !d.Can(provider.CapAtomics):
		return nil, fmt.Errorf("%s has no atomics: %w", d.Info.Name, errors.ErrUnsupported)
	}
	if err := d.Acquire(); err != nil {
		return nil, err
	}
	defer d.Release()
	if err := d.Budgets.Charge(bufpool.RoundToPages(size), bufpool.Newcomer); err != nil {
		return nil, err
	}
	r := &Region{device: d}
	if r.mem, err = sys.Map(size); err == nil {
		r.mr, err = d.PD.Register(r.mem, rights.access())
	}
	if err != nil {
		d.Budgets.Refund(bufpool.RoundToPages(size))
		return nil, errors.Join(err, r.Close())
	}
	at := r.mr.Remote()
	r.remote = Remote{Addr: at.Addr, Length: uint64(size), Key: at.Key, Rights: rights}
	if err := d.Keep((*revoker)(r)); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// Bytes returns the memory, which is good until Close. Peers with the right can change it at any moment.
func (r *Region) Bytes() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.mem
}

// Remote returns the descriptor to send to a peer.
func (r *Region) Remote() Remote { return r.remote }

// Revoke ends all remote access, and keeps the bytes. A peer that uses the key
// afterwards fails, and loses its connection. The end of the loop or the device revokes too.
func (r *Region) Revoke() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.mr == nil {
		return nil
	}
	if err := r.mr.Close(); err != nil {
		return fmt.Errorf("revoke region: %w", err)
	}
	r.mr = nil
	r.device.Forget((*revoker)(r))
	r.device.Budgets.Refund(bufpool.RoundToPages(len(r.mem)))
	return nil
}

// Close revokes the region and unmaps its bytes, which nothing may touch afterwards.
// A peer that is still using it loses its connection, so wait until each has said
// that it is done, or its OnClose has come. A second Close does nothing.
func (r *Region) Close() error {
	if err := r.Revoke(); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	mem := r.mem
	if r.mem = nil; mem == nil {
		return nil
	}
	return sys.Unmap(mem)
}

// RemoteSize is the length of an encoded [Remote]: 24 bytes.
const RemoteSize = wire.DescriptorSize

// Remote describes a peer's region. Fill one in by hand for a peer that has its own encoding.
type Remote struct {
	// Addr is the address of the first byte, in the peer's process.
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

func (r Remote) check(need Rights, offset uint64, length int) error {
	if r.Rights&need == 0 {
		return ErrNoRight
	}
	if offset > r.Length || uint64(length) > r.Length-offset || r.Addr+r.Length < r.Addr {
		return fmt.Errorf("%d bytes at offset %d are %w of %d bytes", length, offset, ErrOutOfBounds, r.Length)
	}
	return nil
}
