//go:build linux

package soft

import (
	"cmp"
	"encoding/binary"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
)

const (
	// controlledQKey in a request stands for the QP's own qkey.
	controlledQKey = 1 << 31
	// reliefInterval datagrams fit Linux's default socket buffer twice over.
	reliefInterval = 64
	sendRetry      = time.Millisecond
)

type ah struct {
	pd   *pd
	attr provider.AHAttr
	dest netip.Addr
	// link carries datagrams to a group, or to a link-local address, for a QP that has no address of its own.
	link localAddr
	// control sets the traffic class and hop limit, for IPv4 and for IPv6.
	control [2][]byte
	closed  atomic.Bool
}

func (p *pd) NewAH(attr provider.AHAttr) (provider.AH, error) {
	a := &ah{pd: p, attr: attr, dest: netip.AddrFrom16(attr.DestGID).Unmap()}
	switch {
	case attr.Port != 1:
		return nil, invalid("soft0 has no port %d", attr.Port)
	case !attr.Global || a.dest.IsUnspecified():
		return nil, invalid("soft0 needs a global address whose GID is the peer's IP address")
	case a.dest.IsMulticast() || needsZone(a.dest):
		table := localAddrs()
		if a.link = table[0]; int(attr.SourceGIDIndex) < len(table) {
			a.link = table[attr.SourceGIDIndex]
		}
	}
	if attr.TrafficClass != 0 {
		a.addControl(unix.IP_TOS, unix.IPV6_TCLASS, attr.TrafficClass)
	}
	if attr.HopLimit != 0 {
		a.addControl(unix.IP_TTL, unix.IPV6_HOPLIMIT, attr.HopLimit)
	}
	if err := p.dev.use(&p.life); err != nil {
		return nil, err
	}
	return a, nil
}

func (a *ah) addControl(option4, option6 int32, value uint8) {
	for i, header := range [...]unix.Cmsghdr{{Level: unix.IPPROTO_IP, Type: option4}, {Level: unix.IPPROTO_IPV6, Type: option6}} {
		control := make([]byte, unix.CmsgSpace(4))
		header.SetLen(unix.CmsgLen(4))
		*(*unix.Cmsghdr)(unsafe.Pointer(&control[0])) = header
		binary.NativeEndian.PutUint32(control[unix.CmsgLen(0):], uint32(value))
		a.control[i] = append(a.control[i], control...)
	}
}

func (a *ah) Close() error {
	if !a.closed.Swap(true) {
		a.pd.dev.unuse(&a.pd.life)
	}
	return nil
}

func (q *qp) pathOf(b *provider.Batch, wr *provider.SendWR) (*ah, error) {
	var a *ah
	if int(wr.AH) < len(b.AHs) {
		a, _ = b.AHs[wr.AH].(*ah)
	}
	switch {
	case wr.Opcode != provider.OpSend && wr.Opcode != provider.OpSendImmediate:
		return nil, invalid("a UD QP can only SEND")
	case a == nil || a.pd != q.pd:
		return nil, invalid("a datagram needs an address handle from the QP's PD")
	case a.closed.Load():
		return nil, net.ErrClosed
	}
	return a, nil
}

// postDatagrams posts list in parts, between which this process's receivers catch up.
func (q *qp) postDatagrams(b *provider.Batch, list *provider.List) error {
	for {
		part := provider.List{First: list.First + list.Posted, Count: min(list.Count-list.Posted, reliefInterval)}
		err := q.postSends(b, &part)
		q.dev.readers.relieve(part.Posted)
		if list.Posted += part.Posted; err != nil || list.Posted == list.Count {
			return err
		}
	}
}

// readers are the engines that have UD sockets. A NIC fills posted receives
// while their owner is busy sending; here the sender does so now and then,
// before its own datagrams overflow a socket.
type readers struct {
	sent atomic.Int32

	mu   sync.Mutex
	qps  map[*engine]int
	list atomic.Pointer[[]*engine]
}

func (r *readers) add(e *engine)    { r.count(e, 1) }
func (r *readers) remove(e *engine) { r.count(e, -1) }

func (r *readers) count(e *engine, change int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.qps == nil {
		r.qps = map[*engine]int{}
	}
	if r.qps[e] += change; r.qps[e] == 0 {
		delete(r.qps, e)
	}
	list := slices.Collect(maps.Keys(r.qps))
	r.list.Store(&list)
}

func (r *readers) relieve(sent int32) {
	if r.sent.Add(sent) < reliefInterval {
		return
	}
	r.sent.Store(0)
	for _, e := range *r.list.Load() {
		e.turn()
	}
}

func (u *datagrams) transmit() {
	q := u.q
	if q.sends.Len() == 0 || u.retry.running() {
		return
	}
	bursts := &q.sendCQ.engine.bursts
	b := bursts.get()
	defer bursts.put(b)
	for q.sends.Len() > 0 && !u.retry.running() {
		if q.attr.State == provider.StateSQE || q.sends.At(0).status != provider.StatusSuccess {
			q.attr.State = provider.StateSQE
			q.flushSends()
			return
		}
		u.sendRun(b)
		b.reset()
	}
}

// sendRun sends the oldest requests that leave by one socket.
func (u *datagrams) sendRun(b *burst) {
	q, first := u.q, u.q.sends.At(0).ah
	count := u.stageRun(b)
	if count == 0 {
		return
	}
	fd, errno := u.socketFor(first)
	sent := 0
	if errno == 0 {
		sent, errno = b.messages.send(fd, count)
	}
	if transient(errno) {
		u.awaitRoom(fd)
		return
	}
	u.retries = 0
	if errno != 0 {
		u.refuse(errno)
	}
	for range sent {
		if w := q.sends.At(0); w.inline() {
			q.inline.drop(int(w.size))
		}
		q.completeSend(provider.StatusSuccess)
	}
}

// stageRun returns how many requests it has put in b. One that is at fault gets its status, and ends the run.
func (u *datagrams) stageRun(b *burst) (count int) {
	q, inline := u.q, u.q.inline.bytes()
	for ; count < min(q.sends.Len(), datagramsPerCall); count++ {
		w := q.sends.At(count)
		if count > 0 && (u.groupLink(w.ah) != u.groupLink(q.sends.At(0).ah) || u.leavesLoopback(w.ah)) {
			break
		}
		if w.status = q.vet(w, mtu); w.status != provider.StatusSuccess {
			break
		}
		w.status = u.stage(b, count, w, inline)
		if w.status != provider.StatusSuccess {
			break
		}
		if w.inline() {
			inline = inline[w.size:]
		}
	}
	return count
}

// leavesLoopback reports whether the QP is bound to loopback and a leads elsewhere, which IPv6 would let out.
func (u *datagrams) leavesLoopback(a *ah) bool {
	return u.link.addr.IsLoopback() && !a.dest.IsLoopback() && !a.dest.IsMulticast()
}

// socketFor returns the socket by which a's datagrams leave, or why there is none.
func (u *datagrams) socketFor(a *ah) (int, unix.Errno) {
	switch {
	case u.leavesLoopback(a):
		return noSocket, unix.ENETUNREACH
	case !a.dest.IsMulticast():
		return u.unicast.fd, 0
	}
	if err := u.openPublisher(u.groupLink(a)); err != nil {
		return noSocket, unix.Errno(-status(err))
	}
	return u.publisher, 0
}

// groupLink is the link by which a's datagrams leave if it names a group, and else zero.
func (u *datagrams) groupLink(a *ah) localAddr {
	if !a.dest.IsMulticast() {
		return localAddr{}
	}
	return cmp.Or(u.link, a.link)
}

// stage makes w the i-th message of b.
func (u *datagrams) stage(b *burst, i int, w *send, inline []byte) provider.Status {
	q, a, start := u.q, w.ah, len(b.staged)
	to, link, family6 := netip.AddrPortFrom(a.dest, uint16(w.RemoteQP)), cmp.Or(u.link, a.link), u.local.Addr().Is6()
	if a.dest.IsMulticast() {
		to = carrier(a.dest, link)
		family6 = to.Addr().Is6()
	}
	h := datagram.Header{
		DestQP: w.RemoteQP & multicastQP, SourceQP: q.number, QKey: w.RemoteKey, DestGID: a.attr.DestGID,
		TrafficClass: a.attr.TrafficClass, HopLimit: a.attr.HopLimit,
	}
	if h.QKey&controlledQKey != 0 {
		h.QKey = q.attr.QKey
	}
	if w.Opcode == provider.OpSendImmediate {
		h.HasImmediate, h.Immediate = true, w.Immediate
	}
	if b.staged = h.Append(b.staged); w.inline() {
		b.staged = append(b.staged, inline[:w.size]...)
	} else if !b.gather(q.pd, &w.buffers, 0, int(w.size), 0, true, start) {
		return provider.StatusLocalProtection
	}
	b.messages.set(i, b.staged[start:])
	b.messages.address(i, to, family6, link.index, a.control[flag(to.Addr().Is6())])
	return provider.StatusSuccess
}

// address directs the i-th message. An IPv6 socket takes IPv4 addresses in mapped form.
func (m *messages) address(i int, to netip.AddrPort, family6 bool, scope int, control []byte) {
	name := &m.names[i]
	if family6 || to.Addr().Is6() {
		*name = unix.RawSockaddrInet6{Family: unix.AF_INET6, Addr: to.Addr().As16(), Scope_id: uint32(scope)}
	} else {
		*(*unix.RawSockaddrInet4)(unsafe.Pointer(name)) = unix.RawSockaddrInet4{Family: unix.AF_INET, Addr: to.Addr().As4()}
	}
	binary.BigEndian.PutUint16((*[2]byte)(unsafe.Pointer(&name.Port))[:], to.Port())
	if len(control) > 0 {
		m.list[i].header.Control = &control[0]
		m.list[i].header.SetControllen(len(control))
	}
}
