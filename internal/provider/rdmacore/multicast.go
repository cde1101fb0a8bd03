//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// membership is one join. Its last three fields are guarded by the channel's mu.
type membership struct {
	// handle is the join's context, by which its events find it.
	handle C.uintptr_t
	ip     netip.Addr
	// addr is kept because leaving compares it byte for byte.
	addr     *C.struct_sockaddr_storage
	sendOnly bool

	group            group
	attached, failed bool
}

// errKernelUnsupported is the kernel's internal ENOTSUPP, which has no name outside it.
const errKernelUnsupported = syscall.Errno(524)

func (i *id) Join(addr netip.Addr, sendOnly bool) error {
	addr = addr.Unmap()
	return i.useDevice(func(d *device) error {
		if err := d.require(provider.CapMulticast, "multicast"); err != nil {
			return err
		}
		if !i.datagram {
			return invalid("only a UD id can join a group")
		}
		sockaddr, err := toSockaddr(netip.AddrPortFrom(addr, 0))
		if err != nil {
			return err
		}
		if err := i.clearFailedJoin(addr); err != nil {
			return err
		}
		m := &membership{handle: process.newHandle(), ip: addr, addr: sockaddr, sendOnly: sendOnly}
		i.setMembership(addr, m)
		flags := C.uint32_t(C.RDMA_MC_JOIN_FLAG_FULLMEMBER)
		if sendOnly {
			flags = C.RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
		}
		result, errno := C.rl_join(i.c, sockaddr, flags, m.handle)
		if err = check(result, errno); err != nil {
			i.setMembership(addr, nil)
		}
		if errors.Is(err, errKernelUnsupported) {
			return fmt.Errorf("%s cannot join this kind of group; RoCEv2 needs an IPv4 one: %w", d.info.Name, syscall.EOPNOTSUPP)
		}
		return err
	})
}

// clearFailedJoin makes way for joining again after an error. A working join is in the way.
func (i *id) clearFailedJoin(addr netip.Addr) error {
	m := i.groups[addr]
	if m == nil {
		return nil
	}
	if err := i.betweenEvents(func() error {
		if !m.failed {
			return fmt.Errorf("the id has already joined that group: %w", syscall.EADDRINUSE)
		}
		return nil
	}); err != nil {
		return err
	}
	return i.leave(addr)
}

// setMembership with nil ends one. Next neither reports nor touches it afterwards.
func (i *id) setMembership(addr netip.Addr, m *membership) {
	i.channel.mu.Lock()
	defer i.channel.mu.Unlock()
	if m == nil {
		delete(i.joins, i.groups[addr].handle)
		delete(i.groups, addr)
		return
	}
	if i.groups == nil {
		i.groups, i.joins = map[netip.Addr]*membership{}, map[C.uintptr_t]*membership{}
	}
	i.groups[addr], i.joins[m.handle] = m, m
}

func (i *id) Leave(addr netip.Addr) error {
	return i.use(func() error { return i.leave(addr.Unmap()) })
}

func (i *id) leave(addr netip.Addr) (err error) {
	m := i.groups[addr]
	if m == nil {
		return fmt.Errorf("the id has not joined that group: %w", syscall.EADDRNOTAVAIL)
	}
	i.setMembership(addr, nil)
	if m.attached {
		err = i.qp.Load().detach(m.group)
	}
	result, errno := C.rl_rdma_leave_multicast(i.c, m.addr)
	return cmp.Or(err, i.device().unlessGone(check(result, errno)))
}

// completeJoin attaches the QP and fills in a multicast event. It reports false
// if the group has been left. It needs channel.mu.
func (i *id) completeJoin(event *provider.Event, param *C.struct_rdma_ud_param) bool {
	m := i.joins[param.private_data]
	if m == nil {
		return false
	}
	event.Group = m.ip
	if event.Type == provider.EventMulticastJoin {
		event.UD = fromUDParam(param)
		if q := i.qp.Load(); q != nil && !m.sendOnly && !m.attached {
			m.group = group{event.UD.Path.DestGID, event.UD.Path.DestLID}
			if err := q.attach(m.group); err != nil {
				event.Type, event.Status = provider.EventMulticastError, statusOf(err)
				event.Cause = fmt.Errorf("attach the QP to the group: %w", err)
			} else {
				m.attached = true
			}
		}
	}
	m.failed = event.Type == provider.EventMulticastError
	return true
}
