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

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// membership is one id's join of one group.
type membership struct {
	// handle is stored as the join's context, which is how an event leads to this struct.
	handle C.uintptr_t
	ip     netip.Addr
	// addr is the address that the join was made with. Leaving compares it byte for byte.
	addr     *C.struct_sockaddr_storage
	sendOnly bool

	// The channel's mu guards the remaining fields.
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
			return errs.Invalid("only a UD id can join a group")
		}
		sockaddr, err := toSockaddr(netip.AddrPortFrom(addr, 0))
		if err != nil {
			return err
		}
		if err := i.clearFailedJoin(addr); err != nil {
			return err
		}
		m := &membership{handle: process.newHandle(), ip: addr, addr: sockaddr, sendOnly: sendOnly}
		i.addMembership(m)
		flags := C.uint32_t(C.RDMA_MC_JOIN_FLAG_FULLMEMBER)
		if sendOnly {
			flags = C.RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER
		}
		result, errno := C.rl_join(i.raw, sockaddr, flags, m.handle)
		err = checkErrno(result, errno)
		if err != nil {
			i.removeMembership(m)
		}
		if errors.Is(err, errKernelUnsupported) {
			return fmt.Errorf("%s cannot join this kind of group; RoCEv2 needs an IPv4 one: %w",
				d.info.Name, syscall.EOPNOTSUPP)
		}
		return err
	})
}

// clearFailedJoin leaves a group whose join has failed, so that the id can join it again. It fails
// if the id has a working membership. The caller holds i.mu.
func (i *id) clearFailedJoin(addr netip.Addr) error {
	m := i.groups[addr]
	if m == nil {
		return nil
	}
	i.channel.mu.Lock()
	failed := m.failed
	i.channel.mu.Unlock()
	if !failed {
		return fmt.Errorf("the id has already joined that group: %w", syscall.EADDRINUSE)
	}
	return i.leave(addr)
}

// addMembership records a join, so that its events are reported. The caller holds i.mu.
func (i *id) addMembership(m *membership) {
	i.channel.mu.Lock()
	defer i.channel.mu.Unlock()
	if i.groups == nil {
		i.groups = map[netip.Addr]*membership{}
		i.joins = map[C.uintptr_t]*membership{}
	}
	i.groups[m.ip] = m
	i.joins[m.handle] = m
}

// removeMembership forgets a join. Afterwards Next neither reports its events nor touches m. The
// caller holds i.mu.
func (i *id) removeMembership(m *membership) {
	i.channel.mu.Lock()
	defer i.channel.mu.Unlock()
	delete(i.groups, m.ip)
	delete(i.joins, m.handle)
}

func (i *id) Leave(addr netip.Addr) error {
	return i.use(func() error { return i.leave(addr.Unmap()) })
}

func (i *id) leave(addr netip.Addr) (err error) {
	m := i.groups[addr]
	if m == nil {
		return fmt.Errorf("the id has not joined that group: %w", syscall.EADDRNOTAVAIL)
	}
	i.removeMembership(m)
	if m.attached {
		err = i.qp.Load().detach(m.group)
	}
	result, errno := C.rl_rdma_leave_multicast(i.raw, m.addr)
	return cmp.Or(err, i.device().ignoreIfRemoved(checkErrno(result, errno)))
}

// completeJoin fills in a multicast event and, after a successful join, attaches the QP. It reports
// false if the group has been left in the meantime. The caller holds channel.mu.
func (i *id) completeJoin(event *provider.Event, param *C.struct_rdma_ud_param) bool {
	m := i.joins[param.private_data]
	if m == nil {
		return false
	}
	event.Group = m.ip
	if event.Type == provider.EventMulticastJoin {
		event.UD = fromUDParam(param)
		if q := i.qp.Load(); q != nil && !m.sendOnly && !m.attached {
			m.group = group{gid: event.UD.Path.DestGID, lid: event.UD.Path.DestLID}
			if err := q.attach(m.group); err != nil {
				setFailure(event, provider.EventMulticastError, fmt.Errorf("attach the QP to the group: %w", err))
			} else {
				m.attached = true
			}
		}
	}
	m.failed = event.Type == provider.EventMulticastError
	return true
}
