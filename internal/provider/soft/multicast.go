//go:build linux

package soft

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const (
	// groupPort is the UDP port of every group.
	groupPort     = 24791
	loopbackIndex = 1
)

// membership is an id's in one group.
type membership struct {
	link localAddr
	// attached is the id's QP, if the join attached it.
	attached *qp
}

// linkOf finds the interface that has addr. Its index is 0 if none has.
func linkOf(addr netip.Addr) localAddr {
	if addr.IsLoopback() {
		return localAddr{addr: addr, index: loopbackIndex}
	}
	for _, link := range localAddrs() {
		if link.addr == addr {
			return link
		}
	}
	return localAddr{addr: addr, index: int(zoneIndex(addr.Zone()))}
}

// overIPv4 reports whether the link's groups travel as IPv4. Loopback has no route for IPv6 groups.
func (l localAddr) overIPv4() bool { return l.addr.Is4() || l.addr.IsLoopback() }

// carrier is where a group's packets are sent on a link. Groups that share one are told apart by their headers.
func carrier(group netip.Addr, link localAddr) netip.AddrPort {
	if group.Is6() && link.overIPv4() {
		var hash uint16
		for _, b := range group.As16() {
			hash = 31*hash + uint16(b)
		}
		group = netip.AddrFrom4([4]byte{239, 254, byte(hash >> 8), byte(hash)})
	}
	return netip.AddrPortFrom(group, groupPort)
}

// openPublisher makes sure of a socket that sends to groups by link.
func (u *datagrams) openPublisher(link localAddr) error {
	if u.publisher != noSocket && u.publisherLink == link {
		return nil
	}
	return u.namespace.Do(func() error {
		fd, err := publisherSocket(link)
		if err != nil {
			return err
		}
		if u.publisher != noSocket {
			closeSocket(u.publisher)
		}
		u.publisher, u.publisherLink = fd, link
		return nil
	})
}

// publisherSocket sends to groups by link and no other way.
func publisherSocket(link localAddr) (int, error) {
	source := link.addr
	if source == netip.IPv6Loopback() {
		source = loopback4()
	}
	fd, err := boundSocket(netip.AddrPortFrom(source, 0), false)
	if err != nil {
		return noSocket, err
	}
	if source.Is4() {
		err = unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_IF, &unix.IPMreqn{Address: source.As4(), Ifindex: int32(link.index)})
	} else {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_IF, link.index)
	}
	if err != nil {
		closeSocket(fd)
		return noSocket, err
	}
	tune(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 0)
	reportErrors(fd)
	return fd, nil
}

// groupSocket hears one group on one link. With a socket for each group, no limit on a socket's memberships applies.
func groupSocket(group netip.Addr, link localAddr) (int, error) {
	at := carrier(group, link)
	fd, err := boundSocket(netip.AddrPortFrom(at.Addr().WithZone(strconv.Itoa(link.index)), at.Port()), true)
	if err != nil {
		return noSocket, err
	}
	if at.Addr().Is4() {
		tune(fd, unix.IPPROTO_IP, unix.IP_MULTICAST_ALL, 0)
		request := unix.IPMreqn{Multiaddr: at.Addr().As4(), Ifindex: int32(link.index)}
		if link.index == 0 && link.addr.Is4() {
			// With neither an index nor an address, the kernel would pick the default route's interface.
			request.Address = link.addr.As4()
		}
		err = unix.SetsockoptIPMreqn(fd, unix.IPPROTO_IP, unix.IP_ADD_MEMBERSHIP, &request)
	} else {
		err = unix.SetsockoptIPv6Mreq(fd, unix.IPPROTO_IPV6, unix.IPV6_JOIN_GROUP, &unix.IPv6Mreq{Multiaddr: at.Addr().As16(), Interface: uint32(link.index)})
	}
	if err != nil {
		closeSocket(fd)
		return noSocket, err
	}
	return fd, nil
}

func (q *qp) AttachMulticast(gid provider.GID, _ uint16) error {
	group := netip.AddrFrom16(gid).Unmap()
	return q.attach(group, q.dev.linkJoinedBy(group))
}

// linkJoinedBy returns the link of the latest id to have joined group, or else loopback.
func (d *device) linkJoinedBy(group netip.Addr) localAddr {
	d.cm.Lock()
	defer d.cm.Unlock()
	if ids := d.members[group]; len(ids) > 0 {
		return ids[len(ids)-1].groups[group].link
	}
	return linkOf(loopback4())
}

// attach uses link only if q has none of its own.
func (q *qp) attach(group netip.Addr, link localAddr) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	u := q.ud
	switch {
	case q.closed:
		return net.ErrClosed
	case u == nil:
		return invalid("only a UD QP can be attached to a group")
	case !group.IsMulticast():
		return invalid("%v is not a multicast address", group)
	case u.groups[group] != nil:
		return nil
	case u.link.addr.IsValid():
		link = u.link
	}
	fd, err := groupSocket(group, link)
	if err != nil {
		return fmt.Errorf("listen to group %v from %v: %w", group, link.addr, err)
	}
	if u.groups == nil {
		u.groups = map[netip.Addr]*udSocket{}
	}
	u.groups[group] = u.adopt(fd, group)
	q.advance()
	return nil
}

func (q *qp) DetachMulticast(gid provider.GID, _ uint16) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	group := netip.AddrFrom16(gid).Unmap()
	switch {
	case q.closed:
		return net.ErrClosed
	case q.ud == nil || q.ud.groups[group] == nil:
		return invalid("the QP is not attached to %v", group)
	}
	s := q.ud.groups[group]
	s.unwatch(q)
	s.close()
	delete(q.ud.groups, group)
	q.ud.unwatched = slices.DeleteFunc(q.ud.unwatched, func(other *udSocket) bool { return other == s })
	return nil
}

func (i *id) Join(group netip.Addr, sendOnly bool) error {
	link := i.link()
	return i.locked(func() error { return i.join(group.Unmap().WithZone(""), link, sendOnly) })
}

func (i *id) join(group netip.Addr, link localAddr, sendOnly bool) error {
	local := link.addr
	switch _, joined := i.groups[group]; {
	case i.reliable():
		return invalid("only an id of a datagram port space can join a group")
	case !group.IsMulticast():
		return invalid("%v is not a multicast address", group)
	case !local.IsValid() || i.state != bound && i.state != addrResolved:
		return invalid("a join needs an id that is bound to an address or has resolved one, and has no route")
	case group.Is4() != local.Is4() && !local.IsLoopback():
		return fmt.Errorf("group %v and the id's address %v are of different families: %w", group, local, syscall.EAFNOSUPPORT)
	case joined:
		return fmt.Errorf("the id has joined %v already: %w", group, syscall.EADDRINUSE)
	case link.index == 0 && local.Is6():
		return fmt.Errorf("no interface that is up has the id's address %v: %w", local, syscall.EADDRNOTAVAIL)
	}
	for _, q := range i.usersOfJoin() {
		q.follow(link)
	}
	member := membership{link: link}
	event := provider.Event{Type: provider.EventMulticastJoin, Group: group, UD: provider.UDParam{Path: i.path(group), QP: multicastQP, QKey: i.qkey()}}
	event.UD.Path.HopLimit, event.UD.Path.SourceGIDIndex = 1, link.row
	if i.qp != nil && !sendOnly {
		if err := i.qp.attach(group, member.link); err != nil {
			event = provider.Event{Type: provider.EventMulticastError, Group: group, Status: status(err), Cause: err}
		} else {
			member.attached = i.qp
		}
	}
	if i.groups == nil {
		i.groups = map[netip.Addr]membership{}
	}
	i.groups[group], i.dev.members[group] = member, append(i.dev.members[group], i)
	i.report(event)
	return nil
}

// usersOfJoin returns the QPs that may send to, or be attached to, a group that i joins.
func (i *id) usersOfJoin() (users []*qp) {
	if i.qp != nil {
		return []*qp{i.qp}
	}
	i.dev.mu.Lock()
	defer i.dev.mu.Unlock()
	for _, q := range i.dev.qps {
		if q.ud != nil {
			users = append(users, q)
		}
	}
	return users
}

// follow has a QP on link's address use link's interface, which may have replaced the one that it began on.
func (q *qp) follow(link localAddr) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ud.link.addr == link.addr && link.index != 0 {
		q.ud.link.index = link.index
	}
}

func (i *id) Leave(group netip.Addr) error {
	return i.locked(func() error {
		group = group.Unmap().WithZone("")
		if _, joined := i.groups[group]; !joined {
			return fmt.Errorf("the id has not joined %v: %w", group, syscall.EADDRNOTAVAIL)
		}
		i.leave(group)
		return nil
	})
}

func (i *id) leave(group netip.Addr) {
	if q := i.groups[group].attached; q != nil {
		_ = q.DetachMulticast(group.As16(), 0) // The QP may have been detached or closed since.
	}
	delete(i.groups, group)
	members := i.dev.members
	if members[group] = slices.DeleteFunc(members[group], func(other *id) bool { return other == i }); len(members[group]) == 0 {
		delete(members, group)
	}
	cancelled := i.channel.events.Extract(func(e provider.Event) bool { return e.Group == group && chargedTo(e) == i })
	i.unfetched.Add(-int32(len(cancelled)))
}
