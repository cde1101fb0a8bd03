//go:build linux

package shm

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

const (
	noFD = -1

	// With these seals, and with all its pages allocated, no access to a segment can fault. The
	// seal against future writes leaves the present mappings writable, and forbids punching holes.
	// It also forbids new writable mappings, so the joiner adds it once it has its own.
	sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
	allSeals  = sizeSeals | unix.F_SEAL_FUTURE_WRITE | unix.F_SEAL_SEAL

	// statBlockSize is the unit in which fstat counts a file's allocated space.
	statBlockSize = 512
)

var errUnsafeSegment = errors.New("the shared memory is not a sealed memfd of the right size with all its pages")

// descriptors is all that the creator hands to the joiner.
type descriptors struct {
	segment   int
	doorbells [2]Doorbell
}

func (d descriptors) list() []int {
	return []int{d.segment, int(d.doorbells[creator]), int(d.doorbells[joiner])}
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		if fd != noFD {
			_ = unix.Close(fd) // Linux releases a descriptor whatever close returns.
		}
	}
}

// Create makes a connection's rings, and sends them to the mailbox at address. Before the caller
// uses them, the peer must have joined them and Confirm must have succeeded. Create is slow.
func Create(address Address) (*Rings, error) {
	fds, err := newDescriptors()
	if err != nil {
		closeAll(fds.list()...)
		return nil, err
	}
	r, err := open(fds, creator)
	if err != nil {
		return nil, err
	}
	if err := address.send(fds); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

// newDescriptors makes a segment and its doorbells. Even if it fails, the caller owns those that it
// returns.
func newDescriptors() (fds descriptors, err error) {
	fds.doorbells = [2]Doorbell{noFD, noFD}
	fds.segment, err = unix.MemfdCreate("rdmaloop", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return fds, fmt.Errorf("create a memfd: %w", err)
	}
	if err := allocate(fds.segment); err != nil {
		return fds, err
	}
	if err := seal(fds.segment, sizeSeals); err != nil {
		return fds, err
	}
	for i := range fds.doorbells {
		fds.doorbells[i], err = newDoorbell()
		if err != nil {
			return fds, err
		}
	}
	return fds, nil
}

// join opens the rings that a peer has made. It takes over fds, even if it fails.
func join(fds descriptors) (*Rings, error) {
	r, err := open(fds, joiner)
	if err != nil {
		return nil, err
	}
	err = seal(fds.segment, allSeals)
	if err == nil {
		// The creator could have left holes, and hidden them behind pages past the end.
		err = allocate(fds.segment)
	}
	if err == nil {
		err = r.Confirm()
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

// open checks the descriptors, and maps the segment. It takes over fds, even if it fails.
func open(fds descriptors, side end) (*Rings, error) {
	err := errors.Join(
		checkSegment(fds.segment, sizeSeals), fds.doorbells[creator].check(), fds.doorbells[joiner].check())
	if err != nil {
		closeAll(fds.list()...)
		return nil, err
	}
	// Faulting the pages in now keeps that cost from the first messages.
	const flags = unix.MAP_SHARED | unix.MAP_POPULATE
	mapping, err := unix.Mmap(fds.segment, 0, SegmentSize, unix.PROT_READ|unix.PROT_WRITE, flags)
	if err != nil {
		closeAll(fds.list()...)
		return nil, fmt.Errorf("map shared memory: %w", err)
	}
	r := newRings(mapping, side, fds.doorbells)
	r.unchecked = fds.segment
	return r, nil
}

func allocate(segment int) error {
	err := error(unix.EINTR)
	// A signal interrupts this call, whatever its handler's flags.
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(segment, 0, 0, int64(SegmentSize))
	}
	if err != nil {
		return fmt.Errorf("allocate shared memory: %w", err)
	}
	return nil
}

func seal(segment, seals int) error {
	if _, err := unix.FcntlInt(uintptr(segment), unix.F_ADD_SEALS, seals); err != nil {
		return fmt.Errorf("seal shared memory: %w", err)
	}
	return nil
}

// checkSegment fails unless segment is ordinary shared memory that has the seals, the size and all
// the pages of a segment. It never blocks.
func checkSegment(segment, wantSeals int) error {
	// Only shared memory has seals. The other calls could block on a file of another kind.
	seals, err := unix.FcntlInt(uintptr(segment), unix.F_GET_SEALS, 0)
	if err != nil || seals&wantSeals != wantSeals {
		return errUnsafeSegment
	}
	var system unix.Statfs_t
	var file unix.Stat_t
	if err := errors.Join(unix.Fstatfs(segment, &system), unix.Fstat(segment, &file)); err != nil {
		return fmt.Errorf("check shared memory: %w", err)
	}
	isWhole := file.Size == int64(SegmentSize) && file.Blocks*statBlockSize >= file.Size
	if system.Type != unix.TMPFS_MAGIC || !isWhole {
		return errUnsafeSegment
	}
	return nil
}

// Confirm fails unless the segment has been sealed so that the peer cannot make it fault. The
// creator calls it once, when the peer says that it has joined. It is fast.
func (r *Rings) Confirm() error {
	if err := checkSegment(r.unchecked, allSeals); err != nil {
		return err
	}
	closeAll(r.unchecked)
	r.unchecked = noFD
	return nil
}

// MarkClosed tells the peer that this end has stopped by choice, and has not crashed. It is fast.
func (r *Rings) MarkClosed() {
	// Until the segment has been confirmed, a store to it could fault.
	if r.unchecked == noFD {
		r.own.closed.Store(1)
	}
}

// Close frees the rings. The peer can still read all that was published. It is slow.
func (r *Rings) Close() {
	_ = unix.Munmap(r.mapping) // It cannot fail for a whole mapping.
	closeAll(r.unchecked, int(r.Doorbell), int(r.peerDoorbell))
}

// IsShortage reports whether err means that memory or descriptors have run out, which may pass.
func IsShortage(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	switch errno {
	case unix.EMFILE, unix.ENFILE, unix.ETOOMANYREFS, unix.ENOMEM, unix.ENOSPC, unix.ENOBUFS, unix.EAGAIN:
		return true
	}
	return false
}
