//go:build linux

package cm

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/ud"
)

// groupHopLimit keeps the datagrams that are sent by a join's path on the local network.
const groupHopLimit = 1

func (i *id) Join(group netip.Addr, sendOnly bool) error {
	group = group.Unmap().WithZone("")
	local := i.localAddr()
	return i.whileOpen(func() error {
		if err := i.checkJoin(group, local); err != nil {
			return err
		}
		i.join(group, local, sendOnly)
		return nil
	})
}

func (i *id) checkJoin(group netip.Addr, local sock.LocalAddr) error {
	addr := local.Addr
	stateAllows := i.state == bound || i.state == addrResolved
	switch {
	case i.reliable():
		return errs.Invalid("only an id of a datagram port space can join a group")
	case !group.IsMulticast():
		return errs.Invalid("%v is not a multicast address", group)
	case !addr.IsValid() || !stateAllows:
		return errs.Invalid("a join needs an id that is bound to an address or has resolved one, and has no route")
	case group.Is4() != addr.Is4() && !addr.IsLoopback():
		return fmt.Errorf("group %v and the id's address %v are of different families: %w",
			group, addr, syscall.EAFNOSUPPORT)
	case i.groups[group] != nil:
		return fmt.Errorf("the id has joined %v already: %w", group, syscall.EADDRINUSE)
	case local.Interface == 0 && addr.Is6():
		return fmt.Errorf("no interface that is up has the id's address %v: %w", addr, syscall.EADDRNOTAVAIL)
	}
	return nil
}

// join makes the id a member, attaches its QP, and reports the outcome. If the QP cannot be
// attached, the id is still a member until it leaves.
func (i *id) join(group netip.Addr, local sock.LocalAddr, sendOnly bool) {
	q, _ := i.ownQP().(*ud.QP)
	membership := i.manager.ud.Join(group, local, q)
	if i.groups == nil {
		i.groups = map[netip.Addr]*ud.Membership{}
	}
	i.groups[group] = membership

	if q != nil && !sendOnly {
		// A QP that has just been closed counts as none, so the join still succeeds.
		if err := membership.Attach(q); err != nil && !errors.Is(err, net.ErrClosed) {
			i.report(provider.Event{
				Type:   provider.EventMulticastError,
				Group:  group,
				Status: eventStatus(err),
				Cause:  err,
			})
			return
		}
	}
	path := i.pathTo(group)
	path.HopLimit = groupHopLimit
	path.SourceGIDIndex = local.GIDIndex
	i.report(provider.Event{
		Type:  provider.EventMulticastJoin,
		Group: group,
		UD:    provider.UDParam{Path: path, QP: base.MulticastQP, QKey: i.qkey()},
	})
}

func (i *id) Leave(group netip.Addr) error {
	group = group.Unmap().WithZone("")
	return i.whileOpen(func() error {
		if i.groups[group] == nil {
			return fmt.Errorf("the id has not joined %v: %w", group, syscall.EADDRNOTAVAIL)
		}
		i.leave(group)
		return nil
	})
}

// leave ends a membership, and takes back its event if that has not been fetched.
func (i *id) leave(group netip.Addr) {
	i.groups[group].Leave()
	delete(i.groups, group)
	cancelled := i.channel.events.Extract(func(e provider.Event) bool { return e.Group == group && ownerOf(e) == i })
	i.unfetched.Add(-int32(len(cancelled)))
}
