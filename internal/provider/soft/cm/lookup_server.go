//go:build linux

package cm

import (
	"math"
	"net/netip"
	"slices"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/fifo"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// maxLookupsAtOnce is how many packets a listener reads before the pump serves other sockets.
	maxLookupsAtOnce = 32
	// maxKnownLookups is how many requests a listener remembers, whether answered or not.
	maxKnownLookups = 1 << 16
)

// lookupKey is what the tries of one lookup have in common.
type lookupKey struct {
	client netip.AddrPort
	token  uint64
}

// lookupRequest is a client's lookup, as its server knows it.
type lookupRequest struct {
	key      lookupKey
	listener *listener
	peer     unix.Sockaddr
	// replyFrom is the control message that sends the reply from the address to which the request
	// came.
	replyFrom []byte
	// reply is nil until the request has been answered.
	reply      []byte
	answeredAt time.Time
}

// lookupTable lets a listener give a repeated request the same reply, and raise no second event.
type lookupTable struct {
	known map[lookupKey]*lookupRequest
	// answered lists the known requests that have a reply, the oldest first.
	answered   fifo.Queue[*lookupRequest]
	unanswered int
}

// expire forgets the requests that were answered more than maxAge ago, and younger answered ones
// too while the table is full.
func (t *lookupTable) expire(maxAge time.Duration) {
	for t.answered.Len() > 0 {
		oldest := *t.answered.At(0)
		if len(t.known) < maxKnownLookups && time.Since(oldest.answeredAt) <= maxAge {
			return
		}
		t.answered.Drop()
		delete(t.known, oldest.key)
	}
}

func (t *lookupTable) add(r *lookupRequest) {
	if t.known == nil {
		t.known = map[lookupKey]*lookupRequest{}
	}
	t.known[r.key] = r
	t.unanswered++
}

// refuseLookups has a bound UD id answer that nobody listens, until it listens or connects.
func (i *id) refuseLookups() error {
	sock.SetOption(i.fd, unix.SOL_SOCKET, unix.SO_RCVBUF, sock.UDPReceiveBuffer)
	if sock.BoundAddr(i.fd).Addr().Is4() {
		sock.SetFlag(i.fd, unix.IPPROTO_IP, unix.IP_PKTINFO, true)
	} else {
		sock.SetFlag(i.fd, unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, true)
	}
	// A listener whose id is not in the listening state refuses every request.
	refuser := &listener{owner: i, fd: i.fd, backlog: math.MaxInt}
	return i.pump.Watch(i.fd, sys.Readable, func() {
		i.manager.mu.Lock()
		defer i.manager.mu.Unlock()
		if i.fd == refuser.fd && i.state != connecting {
			refuser.readLookups()
		}
	})
}

// readLookups handles the requests that wait in a UD listener's socket, and ignores other packets.
func (l *listener) readLookups() {
	packet := make([]byte, lookupBufferSize)
	control := make([]byte, unix.CmsgSpace(unix.SizeofInet6Pktinfo))
	for n := 0; n < maxLookupsAtOnce && !l.mustPause(); n++ {
		size, controlSize, _, peer, err := unix.Recvmsg(l.fd, packet, control, 0)
		if err != nil {
			return
		}
		message, err := datagram.ParseLookup(packet[:size], expectRequest)
		if err != nil || controlSize == 0 {
			continue
		}
		local, replyFrom := parseDestination(control[:controlSize])
		if !local.IsValid() || local.IsMulticast() {
			continue
		}
		key := lookupKey{client: sock.AddrPort(peer), token: message.Token}
		l.handleLookup(&lookupRequest{key: key, listener: l, peer: peer, replyFrom: replyFrom}, &message, local)
	}
}

// parseDestination finds in a packet's control message the address to which the packet came. It
// also returns the control message that sends a reply from that address. Both are zero on failure.
func parseDestination(control []byte) (local netip.Addr, replyFrom []byte) {
	header, data, _, err := unix.ParseOneSocketControlMessage(control)
	if err != nil {
		return netip.Addr{}, nil
	}
	switch {
	case header.Level == unix.IPPROTO_IP && len(data) >= unix.SizeofInet4Pktinfo:
		addr := (*unix.Inet4Pktinfo)(unsafe.Pointer(&data[0])).Spec_dst
		return netip.AddrFrom4(addr), unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: addr})
	case header.Level == unix.IPPROTO_IPV6 && len(data) >= unix.SizeofInet6Pktinfo:
		info := (*unix.Inet6Pktinfo)(unsafe.Pointer(&data[0]))
		local = netip.AddrFrom16(info.Addr).Unmap()
		from := unix.Inet6Pktinfo{Addr: info.Addr}
		if sock.NeedsZone(local) {
			local = local.WithZone(sock.ZoneName(info.Ifindex))
			from.Ifindex = info.Ifindex
		}
		return local, unix.PktInfo6(&from)
	}
	return netip.Addr{}, nil
}

// handleLookup reports a new request to the user. A repeated request gets the same reply again, if
// there is one yet, and a request for which nobody listens is refused. If the table is full it
// drops the request, and the client asks again.
func (l *listener) handleLookup(r *lookupRequest, message *datagram.Lookup, local netip.Addr) {
	table := &l.lookups
	// After Timeouts.Reply, a client has stopped repeating its request.
	table.expire(l.owner.manager.Timeouts.Reply)
	earlier := table.known[r.key]
	switch {
	case earlier != nil:
		earlier.sendReply()
	case l.owner.state != listening || provider.PortSpace(message.Space) != l.owner.space:
		r.answer(datagram.Lookup{Outcome: datagram.NoListener})
	case len(table.known) < maxKnownLookups:
		table.add(r)
		client := l.newRequestID(netip.AddrPortFrom(local, l.owner.route.Local.Port()), r.key.client)
		client.lookupRequest = r
		l.reportRequest(client, provider.ConnParam{PrivateData: slices.Clone(message.PrivateData)})
	}
}

// answer makes reply the request's reply, and sends it.
func (r *lookupRequest) answer(reply datagram.Lookup) {
	reply.Reply = true
	reply.Token = r.key.token
	reply.Space = uint16(r.listener.owner.space)
	r.reply = reply.Append(nil)
	r.sendReply()
}

// sendReply sends the reply, if there is one yet.
func (r *lookupRequest) sendReply() {
	if r.reply != nil {
		_ = unix.Sendmsg(r.listener.fd, r.reply, r.replyFrom, r.peer, 0) // If it fails, the client asks again.
	}
}

// acceptLookup tells the client the number of the id's own QP, or else the number in param.
func (i *id) acceptLookup(param provider.ConnParam) error {
	if err := checkPrivateData(param.PrivateData, datagram.MaxReplyData); err != nil {
		return err
	}
	reply := datagram.Lookup{QP: param.QP & base.QPNumberMask, QKey: i.qkey(), PrivateData: param.PrivateData}
	if q := i.ownQP(); q != nil {
		reply.QP = q.Number()
	}
	i.answerLookup(reply)
	i.state = finished
	return nil
}

// answerLookup sends the user's reply to the id's request, and keeps it for the client's repeats.
func (i *id) answerLookup(reply datagram.Lookup) {
	r := i.lookupRequest
	i.lookupRequest = nil
	r.answer(reply)
	r.answeredAt = time.Now()
	l := r.listener
	l.lookups.answered.Push(r)
	l.lookups.unanswered--
	l.closeSocketIfUnused()
}
