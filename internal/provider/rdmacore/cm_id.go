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

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// id is an rdma_cm_id. Locks are taken in the order qp.mu, id.mu, and then either
// eventChannel.mu or qp.destroyMu.
type id struct {
	raw *C.struct_rdma_cm_id
	// handle is stored as the C id's context, which is how an event leads to this struct.
	handle   C.uintptr_t
	datagram bool
	// fromRequest is set on an id that came with a connect request.
	fromRequest bool
	route       atomic.Pointer[provider.Route]

	// mu is held across each call on the id, however slow. Next never takes it.
	mu        sync.Mutex
	listening bool
	// iwarpQP is the QP of the id's connection on iWARP, whether or not it is the id's own. It
	// stays set when the QP closes.
	iwarpQP *qp

	// qp and settings are set under mu alone, so that a handshake does not wait for the channel's
	// fetches. Clearing qp needs channel.mu too. settings is nil until the connect or accept.
	qp       atomic.Pointer[qp]
	settings atomic.Pointer[connSettings]

	// Changing the next five fields takes both mu and channel.mu, so reading them takes either.
	channel *eventChannel
	closed  bool
	groups  map[netip.Addr]*membership
	// joins holds the same memberships as groups, by their handles.
	joins map[C.uintptr_t]*membership
	// tos is nil until SetTOS. The id of a connect request inherits its listener's tos.
	tos *uint8

	// channel.mu guards the remaining fields.
	toldOfRemoval bool
	// orphans are the C ids of the connect requests that were fetched while this listener was
	// closing. No user sees them, so Close destroys them.
	orphans []*C.struct_rdma_cm_id
}

var errNoDevice = errs.Invalid("the id has no device yet; resolve an address or bind to a device's address first")

// use runs call with i.mu held, unless the id is closed.
func (i *id) use(call func() error) error {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.closed {
		return net.ErrClosed
	}
	return call()
}

// useDevice runs call with i.mu held, if the id is open and has a device that is still there.
// Several of librdmacm's calls crash on an id without a device.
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

// betweenEvents runs a quick change under the channel's lock, so that no event is being fetched
// meanwhile. The caller holds i.mu.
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

// updateRoute copies the addresses and the device from the C id. The caller holds channel.mu.
func (i *id) updateRoute() (err error) {
	route := &provider.Route{
		Local:  fromSockaddr(&i.raw.route.addr.src_storage),
		Remote: fromSockaddr(&i.raw.route.addr.dst_storage),
	}
	d := i.device()
	if d == nil && i.raw.verbs != nil {
		d, err = process.deviceOf(i.raw.verbs)
	}
	if d != nil {
		route.Device = d
		route.Port = uint8(i.raw.port_num)
	}
	i.route.Store(route)
	i.channel.announceRemoval(i)
	return err
}

// afterRouteCall takes the result of a call that may have changed the id's addresses or device. If
// the call succeeded, it updates the route.
func (i *id) afterRouteCall(result C.int, errno error) error {
	if err := checkErrno(result, errno); err != nil {
		return err
	}
	return i.betweenEvents(i.updateRoute)
}

func (i *id) Bind(addr netip.AddrPort) error {
	return i.use(func() error {
		local, err := toSockaddr(addr)
		if err != nil {
			return err
		}
		if err := process.checkGUID(addr.Addr(), netip.AddrPort{}); err != nil {
			return err
		}
		discoverNewDevices()
		result, errno := C.rl_rdma_bind_addr(i.raw, local)
		return i.afterRouteCall(result, errno)
	})
}

func (i *id) Listen(backlog int) error {
	return i.use(func() error {
		result, errno := C.rl_rdma_listen(i.raw, C.int(min(max(backlog, 0), math.MaxInt32)))
		if result == 0 {
			i.listening = true
		}
		return i.afterRouteCall(result, errno)
	})
}

func milliseconds(timeout time.Duration) C.int {
	return C.int(min(max(timeout.Milliseconds(), 1), math.MaxInt32))
}

func (i *id) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	return i.use(func() error {
		remote, err := toSockaddr(dst)
		if err != nil {
			return err
		}
		if err := process.checkGUID(src.Addr(), dst); err != nil {
			return err
		}
		var local *C.struct_sockaddr_storage
		if src.IsValid() {
			if local, err = toSockaddr(src); err != nil {
				return err
			}
		}
		result, errno := C.rl_rdma_resolve_addr(i.raw, local, remote, milliseconds(timeout))
		return i.afterRouteCall(result, errno)
	})
}

func (i *id) ResolveRoute(timeout time.Duration) error {
	return i.useDevice(func(d *device) error {
		// The kernel would find a route over a port that is down, and leave the connect to time
		// out.
		if port, err := d.recentPort(uint8(i.raw.port_num)); err == nil && port.state == provider.PortDown {
			return syscall.ENETDOWN
		}
		result, errno := C.rl_rdma_resolve_route(i.raw, milliseconds(timeout))
		return checkErrno(result, errno)
	})
}

func setOption[T C.uint8_t | C.int](i *id, option C.int, value T) error {
	return i.use(func() error {
		size := C.size_t(unsafe.Sizeof(value))
		//nolint:gocritic // cgo's pointer check expands to 0 == 0
		result, errno := C.rl_rdma_set_option(i.raw, C.RDMA_OPTION_ID, option, unsafe.Pointer(&value), size)
		return checkErrno(result, errno)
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
	return setOption(i, C.RDMA_OPTION_ID_REUSEADDR, C.int(cBool(on)))
}

func (i *id) SetIPv6Only(on bool) error {
	return setOption(i, C.RDMA_OPTION_ID_AFONLY, C.int(cBool(on)))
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
	unreported := c.takePrefetched(i)
	c.mu.Unlock()
	// The id stays in c.ids until the end, so that a request that is fetched meanwhile finds its
	// listener and is added to orphans.
	defer c.dropID(i)

	for addr := range i.groups {
		// Destroying the id would leave the group too, but would not free the library's record.
		_ = i.leave(addr)
	}
	// This waits until any event that Next is holding has been acknowledged.
	result, errno := C.rl_rdma_destroy_id(i.raw)
	err := checkErrno(result, errno)

	c.mu.Lock()
	orphans := i.orphans
	c.mu.Unlock()
	for _, orphan := range orphans {
		result, errno := C.rl_rdma_destroy_id(orphan)
		err = cmp.Or(err, checkErrno(result, errno))
	}
	for _, event := range unreported {
		if event.Type == provider.EventConnectRequest {
			closeErr := event.ID.Close()
			err = cmp.Or(err, closeErr)
		}
	}
	if d := i.device(); d != nil {
		return d.ignoreIfRemoved(err)
	}
	return err
}
