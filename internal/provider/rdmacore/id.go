//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// id is an rdma_cm_id. Locks are taken in the order qp.mu, id.mu, eventChannel.mu.
type id struct {
	c *C.struct_rdma_cm_id
	// handle is the C id's context, by which events find us.
	handle   C.uintptr_t
	datagram bool
	// requested is set on an id that came with a connect request.
	requested bool
	route     atomic.Pointer[provider.Route]

	// mu is held across each call on the id, however slow. Next never takes it.
	mu        sync.Mutex
	listening bool

	// These are set under mu alone, so that a handshake does not queue behind the channel's fetches.
	// Taking qp away needs channel.mu too. terms is nil until the connect or accept.
	qp    atomic.Pointer[qp]
	terms atomic.Pointer[terms]

	// Changing these takes both mu and channel.mu, so reading takes either.
	channel *eventChannel
	closed  bool
	groups  map[netip.Addr]*membership
	// joins holds the same memberships by their handles.
	joins map[C.uintptr_t]*membership
	// tos is nil until one is set. A request starts with its listener's.
	tos *uint8

	// These are guarded by channel.mu.
	toldOfRemoval bool
	// orphans are the requests fetched while this listener was closing.
	orphans []*C.struct_rdma_cm_id
}

var errNoDevice = fmt.Errorf("the id has no device yet; resolve an address or bind a device's own first: %w", syscall.EINVAL)

func (i *id) use(call func() error) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.closed {
		return net.ErrClosed
	}
	return call()
}

// useDevice is for the calls that need a device. Without one, several of them crash.
func (i *id) useDevice(call func(*device) error) error {
	return i.use(func() error {
		d := i.device()
		if d == nil {
			return errNoDevice
		}
		if d.removed.Load() {
			return d.errRemoved()
		}
		return call(d)
	})
}

// betweenEvents runs a quick change while no event is being fetched. It needs i.mu.
func (i *id) betweenEvents(change func() error) error {
	i.channel.mu.Lock()
	defer i.channel.mu.Unlock()
	return change()
}

func (i *id) Route() provider.Route { return *i.route.Load() }

func (i *id) device() *device {
	d, _ := i.route.Load().Device.(*device)
	return d
}

// updateRoute needs channel.mu.
func (i *id) updateRoute() (err error) {
	route := &provider.Route{
		Local:  fromSockaddr(&i.c.route.addr.src_storage),
		Remote: fromSockaddr(&i.c.route.addr.dst_storage),
	}
	d := i.device()
	if d == nil && i.c.verbs != nil {
		d, err = process.deviceOf(i.c.verbs)
	}
	if d != nil {
		route.Device, route.Port = d, uint8(i.c.port_num)
	}
	i.route.Store(route)
	i.channel.announceRemoval(i)
	return err
}

// rerouted finishes a call that may have changed the id's addresses or device.
func (i *id) rerouted(result C.int, errno error) error {
	if err := check(result, errno); err != nil {
		return err
	}
	return i.betweenEvents(i.updateRoute)
}

func (i *id) Bind(addr netip.AddrPort) error {
	return i.use(func() error {
		local, err := toSockaddr(addr)
		if err = cmp.Or(err, process.checkGUID(addr.Addr(), netip.AddrPort{})); err != nil {
			return err
		}
		discoverNewDevices()
		result, errno := C.rl_rdma_bind_addr(i.c, local)
		return i.rerouted(result, errno)
	})
}

func (i *id) Listen(backlog int) error {
	return i.use(func() error {
		result, errno := C.rl_rdma_listen(i.c, C.int(min(max(backlog, 0), math.MaxInt32)))
		i.listening = i.listening || result == 0
		return i.rerouted(result, errno)
	})
}

func milliseconds(timeout time.Duration) C.int {
	return C.int(min(max(timeout.Milliseconds(), 1), math.MaxInt32))
}

func (i *id) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	return i.use(func() error {
		remote, err := toSockaddr(dst)
		if err = cmp.Or(err, process.checkGUID(src.Addr(), dst)); err != nil {
			return err
		}
		var local *C.struct_sockaddr_storage
		if src.IsValid() {
			if local, err = toSockaddr(src); err != nil {
				return err
			}
		}
		result, errno := C.rl_rdma_resolve_addr(i.c, local, remote, milliseconds(timeout))
		return i.rerouted(result, errno)
	})
}

func (i *id) ResolveRoute(timeout time.Duration) error {
	return i.useDevice(func(d *device) error {
		// The kernel finds a route over a port that is down, and lets the connect time out.
		if port, err := d.recentPort(uint8(i.c.port_num)); err == nil && port.state == provider.PortDown {
			return syscall.ENETDOWN
		}
		result, errno := C.rl_rdma_resolve_route(i.c, milliseconds(timeout))
		return check(result, errno)
	})
}

func setOption[T C.uint8_t | C.int](i *id, option C.int, value T) error {
	return i.use(func() error {
		result, errno := C.rl_rdma_set_option(i.c, C.RDMA_OPTION_ID, option, unsafe.Pointer(&value), C.size_t(unsafe.Sizeof(value))) //nolint:gocritic // cgo's pointer check expands to 0 == 0
		return check(result, errno)
	})
}

func (i *id) SetTOS(tos uint8) error {
	if err := setOption(i, C.RDMA_OPTION_ID_TOS, C.uint8_t(tos)); err != nil {
		return err
	}
	return i.use(func() error {
		return i.betweenEvents(func() error {
			i.tos = &tos
			return nil
		})
	})
}

func (i *id) SetACKTimeout(exponent uint8) error {
	return setOption(i, C.RDMA_OPTION_ID_ACK_TIMEOUT, C.uint8_t(exponent))
}

func (i *id) SetReuseAddr(on bool) error {
	return setOption(i, C.RDMA_OPTION_ID_REUSEADDR, C.int(flag(on)))
}

func (i *id) SetIPv6Only(on bool) error {
	return setOption(i, C.RDMA_OPTION_ID_AFONLY, C.int(flag(on)))
}

func (i *id) Close() error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.closed {
		return nil
	}
	if i.qp.Load() != nil {
		return fmt.Errorf("close its QP first: %w", syscall.EBUSY)
	}
	c := i.channel
	c.mu.Lock()
	i.closed = true
	unreported := c.takeHeld(i)
	c.mu.Unlock()
	defer c.dropID(i)

	for addr := range i.groups {
		_ = i.leave(addr) // destroying the id leaves too; this frees the library's record
	}
	// This waits until any event that Next is holding has been acknowledged.
	result, errno := C.rl_rdma_destroy_id(i.c)
	err := check(result, errno)

	c.mu.Lock()
	orphans := i.orphans
	c.mu.Unlock()
	for _, orphan := range orphans {
		result, errno := C.rl_rdma_destroy_id(orphan)
		err = cmp.Or(err, check(result, errno))
	}
	for _, event := range unreported {
		if event.Type == provider.EventConnectRequest {
			err = cmp.Or(err, event.ID.Close())
		}
	}
	if d := i.device(); d != nil {
		return d.unlessGone(err)
	}
	return err
}
