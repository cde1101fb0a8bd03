//go:build cgo && linux

package rdmacore

/*
#cgo nocallback rl_next_cq
#include "library.h"
*/
import "C"

import (
	"errors"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// ackEvery is how many of a CQ's events are acknowledged together, since an acknowledgement takes a
// mutex in the library.
const ackEvery = 128

type compChannel struct {
	object
	raw    *C.struct_ibv_comp_channel
	fd     int
	vector int

	// fetchMu is held from fetching an event until it is counted in its CQ's unacked, and never
	// across a slow call. It also guards cqs.
	fetchMu sync.Mutex
	// cqs holds the channel's open CQs by their C addresses.
	cqs map[C.uintptr_t]*cq
}

func (d *device) NewCompChannel() (provider.CompChannel, error) {
	c := &compChannel{cqs: map[C.uintptr_t]*cq{}}
	create := func() (errno error) {
		c.raw, errno = C.rl_ibv_create_comp_channel(d.raw)
		return checkPointer(c.raw, errno)
	}
	if err := c.open(d, create); err != nil {
		return nil, err
	}
	c.fd = int(c.raw.fd)
	c.vector = d.takeVector()
	if err := syscall.SetNonblock(c.fd, true); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// takeVector returns a completion vector that has the fewest channels, which spreads loops over the
// device's interrupts. The search starts at the process id, so that servers with one loop each are
// spread too.
func (d *device) takeVector() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	fewest := slices.Min(d.vectorUsers)
	for next := os.Getpid(); ; next++ {
		if vector := next % len(d.vectorUsers); d.vectorUsers[vector] == fewest {
			d.vectorUsers[vector]++
			return vector
		}
	}
}

func (d *device) returnVector(vector int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.vectorUsers[vector]--
}

func (c *compChannel) FD() int { return c.fd }

func (c *compChannel) Next() (provider.CQ, bool, error) {
	c.fetchMu.Lock()
	defer c.fetchMu.Unlock()
	if c.closed.Load() {
		return nil, false, net.ErrClosed
	}
	for {
		at, errno := C.rl_next_cq(address(c.raw))
		if at == 0 {
			if isNoEvent(errno) {
				return nil, false, nil
			}
			return nil, false, errnoError(errno)
		}
		q := c.cqs[at]
		if q == nil {
			// The CQ is closing, and its destruction waits for this acknowledgement.
			C.rl_ack_cq(at, 1)
			continue
		}
		q.unacked++
		if q.unacked == ackEvery {
			q.ackEvents()
		}
		return q, true, nil
	}
}

func (c *compChannel) Close() error {
	return c.close("completion queues", func() error {
		c.fetchMu.Lock()
		channel := c.raw
		c.raw = nil
		c.fetchMu.Unlock()
		c.device.returnVector(c.vector)
		return checkResult(C.rl_ibv_destroy_comp_channel(channel))
	})
}
