//go:build linux

package soft

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	lookupsPerTurn = 32
	// A listener remembers at most this many requests, answered or not.
	maxLookups = 1 << 16
	// slowestResend is where the interval between tries stops doubling.
	slowestResend = time.Second
)

// lookup is a UD id's exchange, on either side.
type lookup struct {
	lookupKey
	// packet is the client's request, or the server's reply once there is one.
	packet []byte
	resend alarm

	listener *listener
	// replyFrom is the control message that gives a reply the address that the request came to.
	replyFrom []byte
	peer      unix.Sockaddr
	answered  time.Time
}

type lookupKey struct {
	client netip.AddrPort
	token  uint64
}

// lookupTable lets a listener answer a repeated request with the same reply, and raise no second event.
type lookupTable struct {
	known      map[lookupKey]*lookup
	answered   fifo.Queue[*lookup]
	unanswered int
}

func (i *id) startLookup(param provider.ConnParam) error {
	if err := checkPrivateData(param.PrivateData, datagram.MaxRequestData); err != nil {
		return err
	}
	i.applyTOS()
	l := &lookup{lookupKey: lookupKey{token: random()}}
	request := datagram.Lookup{Space: uint16(i.space), Token: l.token, PrivateData: param.PrivateData}
	l.packet = request.Append(nil)
	i.state, i.lookup = connecting, l
	i.pump.forget(i.fd)
	err := unix.Connect(i.fd, i.peer)
	if err == nil {
		i.setRoute(localAddrOf(i.fd), i.route.Remote)
		err = i.watchAttempt(sys.Readable, i.readReply)
	}
	if err != nil {
		i.lookupFailed(err)
	} else {
		i.tryLookup(i.dev.timeouts.resend, i.dev.timeouts.reply)
	}
	return nil
}

func (i *id) tryLookup(interval, left time.Duration) {
	if left <= 0 {
		i.lookupFailed(fmt.Errorf("no answer to a datagram lookup in %v: %w", i.dev.timeouts.reply, unix.ETIMEDOUT))
		return
	}
	if _, errno := rawSend(i.fd, i.lookup.packet, 0); errno != 0 && !transient(errno) {
		i.lookupFailed(errno)
		return
	}
	i.lookup.resend.set(min(interval, left), &i.dev.cm, func() { i.tryLookup(min(2*interval, slowestResend), left-interval) })
}

func (i *id) lookupFailed(err error) {
	event := provider.Event{Type: provider.EventUnreachable, Status: status(err), Cause: err}
	if errors.Is(err, unix.ECONNREFUSED) {
		event.Status, event.Cause = int32(datagram.NoListener), nil
	}
	i.endAttempt(event)
}

func (i *id) readReply() {
	packet := make([]byte, datagram.LookupSize+1)
	n, errno := rawRecv(i.fd, packet, 0)
	if errno != 0 && !transient(errno) {
		i.lookupFailed(errno)
		return
	}
	reply, err := datagram.ParseLookup(packet[:n], true)
	if err != nil || reply.Token != i.lookup.token {
		return
	}
	event := provider.Event{Type: provider.EventUnreachable, Status: int32(reply.Outcome), Conn: provider.ConnParam{PrivateData: reply.PrivateData}}
	if reply.Outcome == datagram.Accepted {
		event.Type, event.UD = provider.EventEstablished, provider.UDParam{Path: i.path(i.route.Remote.Addr()), QP: reply.QP, QKey: reply.QKey}
	}
	i.endAttempt(event)
}

// refuseLookups has a bound id say that nobody listens, until it listens or connects.
func (i *id) refuseLookups() error {
	prepareLookupSocket(i.fd)
	deaf := &listener{id: i, fd: i.fd, backlog: math.MaxInt}
	return i.pump.watch(i.fd, sys.Readable, func() {
		i.dev.cm.Lock()
		defer i.dev.cm.Unlock()
		if i.fd == deaf.fd && i.state != connecting {
			deaf.readLookups()
		}
	})
}

func prepareLookupSocket(fd int) {
	tune(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBuffer)
	if localAddrOf(fd).Addr().Is4() {
		tune(fd, unix.IPPROTO_IP, unix.IP_PKTINFO, 1)
	} else {
		tune(fd, unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1)
	}
}

// arrivedAt reads a packet's destination, and makes the control message that replies from it.
func arrivedAt(control []byte) (netip.Addr, []byte) {
	header, data, _, err := unix.ParseOneSocketControlMessage(control)
	switch {
	case err != nil:
	case header.Level == unix.IPPROTO_IP && len(data) >= unix.SizeofInet4Pktinfo:
		addr := (*unix.Inet4Pktinfo)(unsafe.Pointer(&data[0])).Spec_dst
		return netip.AddrFrom4(addr), unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: addr})
	case header.Level == unix.IPPROTO_IPV6 && len(data) >= unix.SizeofInet6Pktinfo:
		info := (*unix.Inet6Pktinfo)(unsafe.Pointer(&data[0]))
		addr, from := netip.AddrFrom16(info.Addr).Unmap(), unix.Inet6Pktinfo{Addr: info.Addr}
		if needsZone(addr) {
			addr, from.Ifindex = addr.WithZone(zoneName(info.Ifindex)), info.Ifindex
		}
		return addr, unix.PktInfo6(&from)
	}
	return netip.Addr{}, nil
}

func (l *listener) readLookups() {
	packet, control := make([]byte, datagram.LookupSize+1), make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	for n := 0; n < lookupsPerTurn && !l.full(); n++ {
		size, controlSize, _, peer, err := unix.Recvmsg(l.fd, packet, control, 0)
		if err != nil {
			return
		}
		request, err := datagram.ParseLookup(packet[:size], false)
		if err != nil || controlSize == 0 {
			continue
		}
		if local, replyFrom := arrivedAt(control[:controlSize]); local.IsValid() && !local.IsMulticast() {
			key := lookupKey{addrPort(peer), request.Token}
			l.takeLookup(&lookup{lookupKey: key, listener: l, replyFrom: replyFrom, peer: peer}, &request, local)
		}
	}
}

func (l *listener) takeLookup(next *lookup, request *datagram.Lookup, local netip.Addr) {
	t := &l.lookups
	for t.answered.Len() > 0 && (len(t.known) >= maxLookups || time.Since((*t.answered.At(0)).answered) > l.id.dev.timeouts.reply) {
		delete(t.known, t.answered.Pop().lookupKey)
	}
	switch earlier := t.known[next.lookupKey]; {
	case earlier != nil:
		earlier.sendReply()
	case l.id.state != listening || provider.PortSpace(request.Space) != l.id.space:
		next.reply(datagram.Lookup{Outcome: datagram.NoListener})
	case len(t.known) < maxLookups:
		if t.known == nil {
			t.known = map[lookupKey]*lookup{}
		}
		t.known[next.lookupKey] = next
		t.unanswered++
		child := l.newChild(netip.AddrPortFrom(local, l.id.route.Local.Port()), next.client)
		child.lookup = next
		l.announce(child, provider.ConnParam{PrivateData: slices.Clone(request.PrivateData)})
	}
}

func (l *lookup) reply(answer datagram.Lookup) {
	answer.Reply, answer.Token, answer.Space = true, l.token, uint16(l.listener.id.space)
	l.packet = answer.Append(nil)
	l.sendReply()
}

// sendReply may fail, and the client then asks again.
func (l *lookup) sendReply() {
	if l.packet != nil {
		_ = unix.Sendmsg(l.listener.fd, l.packet, l.replyFrom, l.peer, 0)
	}
}

func (i *id) acceptLookup(param provider.ConnParam) error {
	if err := checkPrivateData(param.PrivateData, datagram.MaxReplyData); err != nil {
		return err
	}
	answer := datagram.Lookup{QP: param.QP & multicastQP, QKey: i.qkey(), PrivateData: param.PrivateData}
	if i.qp != nil {
		answer.QP = i.qp.number
	}
	i.answerLookup(answer)
	i.state, i.lookup = finished, nil
	return nil
}

func (i *id) answerLookup(answer datagram.Lookup) {
	l := i.lookup
	l.reply(answer)
	l.answered = time.Now()
	l.listener.lookups.answered.Push(l)
	l.listener.lookups.unanswered--
	l.listener.closeIfUnused()
}
