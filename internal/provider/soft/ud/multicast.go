//go:build linux

package ud

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// groupPort is the UDP port of every group.
const groupPort = 24791

// ipGroupFor returns the IP group that carries group's packets on local's interface. That is the
// group itself, except that an IPv6 group is hashed into 239.254.0.0/16 if local is IPv4 or is on
// loopback, which has no route for IPv6 groups. Groups with the same hash are told apart by their
// packets' headers.
func ipGroupFor(group netip.Addr, local sock.LocalAddr) netip.Addr {
	overIPv4 := local.Addr.Is4() || local.Addr.IsLoopback()
	if !group.Is6() || !overIPv4 {
		return group
	}
	var hash uint16
	for _, b := range group.As16() {
		hash = 31*hash + uint16(b)
	}
	return netip.AddrFrom4([4]byte{239, 254, byte(hash >> 8), byte(hash)})
}

// Membership is a CM id's place in one group. The connection manager's lock guards it.
type Membership struct {
	service *Service
	group   netip.Addr
	local   sock.LocalAddr
	// attached is the QP that Attach attached, if any.
	attached *QP
}

// Join records that an id at local has joined group. A QP with no address of its own that is later
// attached to the group listens on local's interface. own is the id's QP, or nil if the id has
// none.
func (s *Service) Join(group netip.Addr, local sock.LocalAddr, own *QP) *Membership {
	if own != nil {
		own.updateInterface(local)
	} else {
		// Any QP may send to the group, or be attached to it.
		for _, other := range s.dev.QPs() {
			if q, ok := other.(*QP); ok {
				q.updateInterface(local)
			}
		}
	}
	m := &Membership{service: s, group: group, local: local}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.joins[group] = append(s.joins[group], m)
	return m
}

// updateInterface has a QP at local's address use local's interface, which may have replaced the
// one on which the QP was made.
func (q *QP) updateInterface(local sock.LocalAddr) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if q.local.Addr == local.Addr && local.Interface != 0 {
		q.local.Interface = local.Interface
	}
}

// Attach has q receive the group's datagrams until Leave.
func (m *Membership) Attach(q *QP) error {
	if err := q.attach(m.group, m.local); err != nil {
		return err
	}
	m.attached = q
	return nil
}

// Leave ends the membership, and detaches the QP that Attach attached.
func (m *Membership) Leave() {
	if m.attached != nil {
		_ = m.attached.detach(m.group) // Its user may have detached or closed it since.
	}
	s := m.service
	s.mu.Lock()
	defer s.mu.Unlock()
	s.joins[m.group] = slices.DeleteFunc(s.joins[m.group], func(other *Membership) bool { return other == m })
	if len(s.joins[m.group]) == 0 {
		delete(s.joins, m.group)
	}
}

// latestJoin returns the address of the id that joined group last, or loopback if no id is in the
// group.
func (s *Service) latestJoin(group netip.Addr) sock.LocalAddr {
	s.mu.Lock()
	defer s.mu.Unlock()
	if joins := s.joins[group]; len(joins) > 0 {
		return joins[len(joins)-1].local
	}
	return sock.FindLocal(sock.Loopback4())
}

// AttachMulticast has the QP receive the datagrams of the group whose IP address is gid. Attaching
// it again does nothing.
func (q *QP) AttachMulticast(gid provider.GID, _ uint16) error {
	group := netip.AddrFrom16(gid).Unmap()
	return q.attach(group, q.service.latestJoin(group))
}

// attach listens to group on the QP's own interface, or on local's interface if the QP has no
// address of its own.
func (q *QP) attach(group netip.Addr, local sock.LocalAddr) error {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if err := q.CheckOpen(); err != nil {
		return err
	}
	if !group.IsMulticast() {
		return errs.Invalid("%v is not a multicast address", group)
	}
	if q.groups[group] != nil {
		return nil
	}
	if q.local.Addr.IsValid() {
		local = q.local
	}
	fd, err := openGroupSocket(group, local)
	if err != nil {
		return fmt.Errorf("listen to group %v from %v: %w", group, local.Addr, err)
	}
	if q.groups == nil {
		q.groups = map[netip.Addr]*receiveSocket{}
	}
	q.groups[group] = q.addSocket(fd, group)
	q.Advance()
	return nil
}

// DetachMulticast stops the QP from receiving the datagrams of the group whose IP address is gid.
func (q *QP) DetachMulticast(gid provider.GID, _ uint16) error {
	return q.detach(netip.AddrFrom16(gid).Unmap())
}

func (q *QP) detach(group netip.Addr) error {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if err := q.CheckOpen(); err != nil {
		return err
	}
	s := q.groups[group]
	if s == nil {
		return errs.Invalid("the QP is not attached to %v", group)
	}
	s.Stop()
	s.close()
	delete(q.groups, group)
	q.paused = slices.DeleteFunc(q.paused, func(other *receiveSocket) bool { return other == s })
	return nil
}
