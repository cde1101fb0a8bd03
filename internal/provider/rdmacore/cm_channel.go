//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"fmt"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
)

// eventChannel is an rdma_event_channel, and the ids whose events come on it.
type eventChannel struct {
	raw *C.struct_rdma_event_channel
	// epoll is the descriptor that the user watches. It is readable when the kernel has an event,
	// or notices has an entry.
	epoll int
	// notices holds the ids whose devices have been removed. The kernel's own removal event is not
	// enough: an id that has yet to be accepted never gets it, and other ids may get it only after
	// this process has released the device.
	//
	// The queue has a second use. A nil entry is pushed for each event in prefetched, only to make
	// epoll readable.
	notices *fdqueue.Queue[*id]
	// lockOrder decides which of two channels is locked first.
	lockOrder C.uintptr_t

	// mu is held from fetching an event until it is acknowledged, and never across a slow call. It
	// also guards the parts of each id that a fetch touches.
	mu     sync.Mutex
	closed bool
	// ids holds the channel's ids by id.handle.
	ids map[C.uintptr_t]*id
	// prefetched holds the events that had to be fetched early, so that a listener could migrate.
	// Next returns them before the kernel's.
	prefetched []provider.Event
	// discovered is when a fetch last looked for new devices.
	discovered time.Time
}

func (s *stack) NewEventChannel() (provider.EventChannel, error) {
	// Setting up a device is slow, so do it now, and not inside Next when an event first names the
	// device.
	if _, err := s.Devices(); err != nil {
		return nil, err
	}
	channel, errno := C.rl_rdma_create_event_channel()
	if channel == nil {
		return nil, diagnose("/", errnoError(errno))
	}
	c := &eventChannel{raw: channel, epoll: -1, lockOrder: s.newHandle(), ids: map[C.uintptr_t]*id{}}
	if err := c.openDescriptors(); err != nil {
		c.destroy()
		return nil, err
	}
	s.channels.Store(c, nil)
	return c, nil
}

func (c *eventChannel) openDescriptors() error {
	notices, err := fdqueue.New[*id]()
	if err != nil {
		return err
	}
	c.notices = notices
	c.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return err
	}
	if err := watchReadable(c.epoll, int(c.raw.fd)); err != nil {
		return err
	}
	return watchReadable(c.epoll, c.notices.FD())
}

func (c *eventChannel) destroy() {
	_ = unix.Close(c.epoll)
	if c.notices != nil {
		_ = c.notices.Close()
	}
	C.rl_rdma_destroy_event_channel(c.raw)
}

func (c *eventChannel) FD() int { return c.epoll }

func (c *eventChannel) NewID(space provider.PortSpace) (provider.ID, error) {
	if space != provider.SpaceTCP && space != provider.SpaceUDP && space != provider.SpaceIPoIB {
		return nil, errs.Invalid("unknown port space %#x", uint16(space))
	}
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return nil, net.ErrClosed
	}
	datagram := space != provider.SpaceTCP
	i := c.addID(datagram)
	c.mu.Unlock()

	var created *C.struct_rdma_cm_id
	//nolint:gocritic // cgo's pointer check expands to 0 == 0
	result, errno := C.rl_rdma_create_id(c.raw, &created, i.handle, C.int(space))
	if err := checkErrno(result, errno); err != nil {
		c.dropID(i)
		return nil, err
	}
	i.raw = created
	return i, nil
}

// noRoute is the route that every id starts with. It is shared, and never written to.
var noRoute = new(provider.Route)

// addID makes an id that has no C id yet. The caller holds c.mu.
func (c *eventChannel) addID(datagram bool) *id {
	i := &id{channel: c, handle: process.newHandle(), datagram: datagram}
	i.route.Store(noRoute)
	c.ids[i.handle] = i
	return i
}

func (c *eventChannel) dropID(i *id) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.ids, i.handle)
}

func (c *eventChannel) Next() (provider.Event, bool, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return provider.Event{}, false, net.ErrClosed
	}
	if len(c.prefetched) > 0 {
		event := c.prefetched[0]
		c.prefetched = slices.Delete(c.prefetched, 0, 1)
		return event, true, nil
	}
	if event, ok, err := c.fetch(); ok || err != nil {
		return event, ok, err
	}
	return c.nextRemoval()
}

// fetch returns the kernel's next event that is to be reported. The caller holds c.mu.
func (c *eventChannel) fetch() (provider.Event, bool, error) {
	if time.Since(c.discovered) >= discoverEvery {
		discoverNewDevices()
		c.discovered = time.Now()
	}
	for {
		var fetched *C.struct_rdma_cm_event
		//nolint:gocritic // cgo's pointer check expands to 0 == 0
		result, errno := C.rl_rdma_get_cm_event(c.raw, &fetched)
		err := checkErrno(result, errno)
		if isNoEvent(err) {
			return provider.Event{}, false, nil
		}
		if err != nil {
			return provider.Event{}, false, err
		}
		event, ok := c.translate(fetched, errno)
		C.rl_rdma_ack_cm_event(fetched)
		if ok {
			return event, true, nil
		}
	}
}

// nextRemoval returns a removal event for the next id in notices that is still open on this
// channel, and has not had a removal event yet. The caller holds c.mu.
func (c *eventChannel) nextRemoval() (provider.Event, bool, error) {
	for {
		i, ok, err := c.notices.Next()
		if !ok {
			return provider.Event{}, false, err
		}
		isOpenHere := i != nil && c.ids[i.handle] == i && !i.closed
		if isOpenHere && !i.toldOfRemoval {
			i.toldOfRemoval = true
			return provider.Event{Type: provider.EventDeviceRemoval, ID: i}, true, nil
		}
	}
}

func (c *eventChannel) announceRemovals() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, i := range c.ids {
		c.announceRemoval(i)
	}
}

// announceRemoval queues a removal event if the id's device has been removed. The caller holds
// c.mu.
func (c *eventChannel) announceRemoval(i *id) {
	if d := i.device(); d != nil && d.removed.Load() {
		c.notices.Push(i)
	}
}

func (c *eventChannel) Close() error {
	c.mu.Lock()
	wasClosed := c.closed
	ids := len(c.ids)
	c.closed = ids == 0
	c.mu.Unlock()
	if ids > 0 {
		return fmt.Errorf("close its ids first (%d open): %w", ids, syscall.EBUSY)
	}
	if !wasClosed {
		process.channels.Delete(c)
		c.destroy()
	}
	return nil
}
