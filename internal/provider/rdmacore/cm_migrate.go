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
		// rdma_migrate_id waits for unacknowledged events. With both channels locked there are no
		// such events.
		first := from
		second := to
		if first.lockOrder > second.lockOrder {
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
			// The kernel would move a queued request but leave its new id behind, and librdmacm
			// would then drop the request. So fetch the requests first, and let moveTo move them.
			if err := from.prefetchAll(); err != nil {
				return err
			}
		}
		if err := i.moveTo(to); err != nil {
			return err
		}
		// The kernel moves queued events without waking the new channel. Modifying the entry makes
		// epoll look at the descriptor again.
		return unix.EpollCtl(to.epoll, unix.EPOLL_CTL_MOD, int(to.raw.fd), &unix.EpollEvent{Events: unix.EPOLLIN})
	})
}

// moveTo moves the id and its prefetched events to another channel, along with the new ids of any
// connect requests among them. The caller holds both channels' locks.
func (i *id) moveTo(to *eventChannel) (err error) {
	from := i.channel
	result, errno := C.rl_rdma_migrate_id(i.raw, to.raw)
	if err := checkErrno(result, errno); err != nil {
		return err
	}
	delete(from.ids, i.handle)
	to.ids[i.handle] = i
	i.channel = to
	for _, event := range from.takePrefetched(i) {
		if event.Type == provider.EventConnectRequest {
			err = errors.Join(err, event.ID.(*id).moveTo(to))
		}
		to.addPrefetched(event)
	}
	to.announceRemoval(i)
	return err
}

// prefetchAll fetches all the events that the kernel has queued, and keeps them for Next. The
// caller holds c.mu.
func (c *eventChannel) prefetchAll() error {
	for {
		event, ok, err := c.fetch()
		if !ok {
			return err
		}
		c.addPrefetched(event)
	}
}

// addPrefetched keeps an event for Next, and makes the channel readable. The caller holds c.mu.
func (c *eventChannel) addPrefetched(event provider.Event) {
	c.prefetched = append(c.prefetched, event)
	c.notices.Push(nil)
}

// takePrefetched removes and returns an id's prefetched events. For a listener, they include its
// connect requests. The caller holds c.mu.
func (c *eventChannel) takePrefetched(i *id) (taken []provider.Event) {
	c.prefetched = slices.DeleteFunc(c.prefetched, func(event provider.Event) bool {
		mine := event.ID == provider.ID(i) || event.Listener == provider.ID(i)
		if mine {
			taken = append(taken, event)
		}
		return mine
	})
	return taken
}
