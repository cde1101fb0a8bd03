//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"errors"
	"net"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

func (i *id) Migrate(channel provider.EventChannel) error {
	return i.use(func() error {
		from := i.channel
		to, ok := channel.(*eventChannel)
		if !ok {
			return errForeign
		}
		if to == from {
			return nil
		}
		// With both locks held no event is unacknowledged, so the call has nothing to wait for.
		first, second := from, to
		if first.rank > second.rank {
			first, second = second, first
		}
		first.mu.Lock()
		defer first.mu.Unlock()
		second.mu.Lock()
		defer second.mu.Unlock()
		if to.closed {
			return net.ErrClosed
		}
		if i.listening {
			// The kernel would move a queued request but leave its new id behind, and librdmacm then drops it.
			if err := from.holdQueued(); err != nil {
				return err
			}
		}
		if err := i.moveTo(to); err != nil {
			return err
		}
		// The kernel moves queued events without waking the new channel. This makes epoll look again.
		return unix.EpollCtl(to.epoll, unix.EPOLL_CTL_MOD, int(to.c.fd), &unix.EpollEvent{Events: unix.EPOLLIN})
	})
}

// moveTo moves the id, its held events and the ids of the requests among them. It needs both channels' locks.
func (i *id) moveTo(to *eventChannel) (err error) {
	from := i.channel
	result, errno := C.rl_rdma_migrate_id(i.c, to.c)
	if err := check(result, errno); err != nil {
		return err
	}
	delete(from.ids, i.handle)
	to.ids[i.handle], i.channel = i, to
	for _, event := range from.takeHeld(i) {
		if event.Type == provider.EventConnectRequest {
			err = errors.Join(err, event.ID.(*id).moveTo(to))
		}
		to.hold(event)
	}
	to.announceRemoval(i)
	return err
}

// holdQueued fetches all that the kernel has queued, and keeps it for Next. It needs c.mu.
func (c *eventChannel) holdQueued() error {
	for {
		event, ok, err := c.fetch()
		if !ok {
			return err
		}
		c.hold(event)
	}
}

// hold needs c.mu.
func (c *eventChannel) hold(event provider.Event) {
	c.held = append(c.held, event)
	c.notices.Push(nil)
}

// takeHeld removes the held events of an id, with its requests if it listens. It needs c.mu.
func (c *eventChannel) takeHeld(i *id) (taken []provider.Event) {
	c.held = slices.DeleteFunc(c.held, func(event provider.Event) bool {
		mine := event.ID == provider.ID(i) || event.Listener == provider.ID(i)
		if mine {
			taken = append(taken, event)
		}
		return mine
	})
	return taken
}
