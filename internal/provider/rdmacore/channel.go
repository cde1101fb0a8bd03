//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/fdqueue"
)

type eventChannel struct {
	c *C.struct_rdma_event_channel
	// epoll is readable when the kernel has an event or notices has an entry.
	epoll int
	// notices holds the ids of removed devices. The kernel tells them too, but not
	// before they are accepted, and perhaps only after we have let the device go.
	// A nil entry only keeps epoll readable for an event in held.
	notices *fdqueue.Queue[*id]
	// rank orders the locks of two channels.
	rank C.uintptr_t

	// mu is held from fetching an event until it is acknowledged, and never across
	// a slow call. It also guards the parts of each id that a fetch touches.
	mu     sync.Mutex
	closed bool
	ids    map[C.uintptr_t]*id
	// held are the events that a listener's move fetched early. They come before the kernel's.
	held []provider.Event
	// discovered is when a fetch last looked for new devices.
	discovered time.Time
}

func (s *stack) NewEventChannel() (provider.EventChannel, error) {
	// Adopting devices is slow, so do it now rather than when an event names one.
	if _, err := s.Devices(); err != nil {
		return nil, err
	}
	channel, errno := C.rl_rdma_create_event_channel()
	if channel == nil {
		return nil, diagnose("/", failure(errno))
	}
	c := &eventChannel{c: channel, epoll: -1, rank: s.newHandle(), ids: map[C.uintptr_t]*id{}}
	if err := c.openDescriptors(); err != nil {
		c.destroy()
		return nil, err
	}
	s.channels.Store(c, nil)
	return c, nil
}

func (c *eventChannel) openDescriptors() (err error) {
	if c.notices, err = fdqueue.New[*id](); err != nil {
		return err
	}
	if c.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return err
	}
	return cmp.Or(watchReadable(c.epoll, int(c.c.fd)), watchReadable(c.epoll, c.notices.FD()))
}

func (c *eventChannel) destroy() {
	_ = unix.Close(c.epoll)
	if c.notices != nil {
		_ = c.notices.Close()
	}
	C.rl_rdma_destroy_event_channel(c.c)
}

func (c *eventChannel) FD() int { return c.epoll }

func (c *eventChannel) NewID(space provider.PortSpace) (provider.ID, error) {
	if space != provider.SpaceTCP && space != provider.SpaceUDP && space != provider.SpaceIPoIB {
		return nil, invalid("unknown port space %#x", uint16(space))
	}
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return nil, net.ErrClosed
	}
	i := c.addID(space != provider.SpaceTCP)
	c.mu.Unlock()

	var made *C.struct_rdma_cm_id
	result, errno := C.rl_rdma_create_id(c.c, &made, i.handle, C.int(space)) //nolint:gocritic // cgo's pointer check expands to 0 == 0
	if err := check(result, errno); err != nil {
		c.dropID(i)
		return nil, err
	}
	i.c = made
	return i, nil
}

// noRoute is where every id starts. Nobody writes to it.
var noRoute = new(provider.Route)

// addID needs c.mu.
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
	if len(c.held) > 0 {
		event := c.held[0]
		c.held = slices.Delete(c.held, 0, 1)
		return event, true, nil
	}
	if event, ok, err := c.fetch(); ok || err != nil {
		return event, ok, err
	}
	return c.nextRemoval()
}

// fetch takes the kernel's next event. It needs c.mu.
func (c *eventChannel) fetch() (provider.Event, bool, error) {
	if time.Since(c.discovered) >= discoverEvery {
		discoverNewDevices()
		c.discovered = time.Now()
	}
	for {
		var fetched *C.struct_rdma_cm_event
		result, errno := C.rl_rdma_get_cm_event(c.c, &fetched) //nolint:gocritic // cgo's pointer check expands to 0 == 0
		if err := check(result, errno); drained(err) {
			return provider.Event{}, false, nil
		} else if err != nil {
			return provider.Event{}, false, err
		}
		event, ok := c.translate(fetched, errno)
		C.rl_rdma_ack_cm_event(fetched)
		if ok {
			return event, true, nil
		}
	}
}

func (c *eventChannel) nextRemoval() (provider.Event, bool, error) {
	for {
		i, ok, err := c.notices.Next()
		if !ok {
			return provider.Event{}, false, err
		}
		if i != nil && c.ids[i.handle] == i && !i.closed && !i.toldOfRemoval {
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

// announceRemoval queues an event if the id's device is removed. It needs c.mu.
func (c *eventChannel) announceRemoval(i *id) {
	if d := i.device(); d != nil && d.removed.Load() {
		c.notices.Push(i)
	}
}

func (c *eventChannel) Close() error {
	c.mu.Lock()
	wasClosed, ids := c.closed, len(c.ids)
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
