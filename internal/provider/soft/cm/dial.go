//go:build linux

package cm

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

var errNoReply = errors.New("the server closed the connection with no MPA reply: " +
	"it is shutting down, is out of descriptors, or does not speak iWARP")

// dial starts an RC client's handshake. Once it has returned nil, the outcome comes as an event.
func (i *id) dial(param provider.ConnParam) error {
	if err := i.prepareHandshake(&param); err != nil {
		return err
	}
	i.applyTOS()
	// The request does not ask for MPA's peer-to-peer mode, in which the client promises an empty
	// opening message. Linux's siw crashes its kernel if a client in that mode leaves before its
	// first frame.
	request := iwarp.Handshake{
		Revision:    iwarp.Revision,
		Enhanced:    true,
		CRC:         wantCRC(),
		Extension:   i.newestExtension(),
		IRD:         uint16(param.ResponderResources),
		ORD:         uint16(param.InitiatorDepth),
		PrivateData: slices.Clone(param.PrivateData),
	}
	i.state = connecting
	i.handshake = &handshake{param: param, request: request}
	i.handshake.deadline.Set(i.manager.Timeouts.Reply, &i.manager.mu, i.dialTimedOut)
	i.connectTCP()
	return nil
}

func (i *id) dialTimedOut() {
	limit := i.manager.Timeouts.Reply
	cause := fmt.Errorf("no answer to a TCP connect in %v", limit)
	if !i.handshake.sent.IsZero() {
		cause = fmt.Errorf("no MPA reply in %v: the server has not answered the request, or does not speak iWARP",
			limit)
	}
	i.endAttempt(provider.Event{Type: provider.EventUnreachable, Status: eventStatus(unix.ETIMEDOUT), Cause: cause})
}

// connectTCP starts the TCP connection, on which the request leaves as soon as it can.
func (i *id) connectTCP() {
	err := sock.Connect(i.fd, i.peer)
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		i.dialFailed(err)
		return
	}
	// The kernel may have chosen the port only now.
	i.setRoute(netip.AddrPortFrom(i.route.Local.Addr(), sock.BoundAddr(i.fd).Port()), i.route.Remote)
	// On one host TCP has connected already, and the request can leave at once.
	interest, err := i.sendRequest()
	if err == nil {
		err = i.watchAttempt(interest, i.continueDial)
	}
	if err != nil {
		i.dialFailed(err)
	}
}

// continueDial takes the handshake as far as the socket allows.
func (i *id) continueDial() {
	if !i.handshake.sent.IsZero() {
		i.readReply()
		return
	}
	interest, err := i.sendRequest()
	if err != nil {
		i.dialFailed(err)
		return
	}
	i.pump.SetInterest(i.fd, interest)
}

// sendRequest sends the request if TCP has connected, and returns what to wait for next.
func (i *id) sendRequest() (sys.Readiness, error) {
	err := sendHandshake(i.fd, &i.handshake.request)
	if errors.Is(err, unix.EAGAIN) {
		return sys.Writable, nil
	}
	if err == nil {
		i.handshake.sent = time.Now()
	}
	return sys.Readable, err
}

func (i *id) readReply() {
	h := i.handshake
	reply, whole, err := h.read(i.fd, expectReply)
	switch {
	case isHangUp(err) && len(h.received) == 0 && !h.request.PeerToPeer:
		i.redialPeerToPeer()
	case err != nil:
		i.dialFailed(err)
	case !whole:
		// The rest of the reply will make the socket ready again.
	case reply.Reject:
		i.endAttempt(provider.Event{
			Type:   provider.EventRejected,
			Status: eventStatus(unix.ECONNRESET),
			Conn:   provider.ConnParam{PrivateData: reply.PrivateData},
		})
	default:
		if err := i.finishDial(&reply); err != nil {
			i.dialFailed(err)
		}
	}
}

// redialPeerToPeer dials once more, in peer-to-peer mode, a server that has hung up with no reply.
// Intel's NICs do that to any request in another mode. It reuses the socket, which keeps the dial
// in its network namespace.
func (i *id) redialPeerToPeer() {
	h := i.handshake
	h.request.PeerToPeer = true
	h.request.RTRWrite = true
	h.sent = time.Time{}
	i.pump.Forget(i.fd)
	// Connecting a TCP socket to no address at all disconnects it.
	if err := sock.Connect(i.fd, sock.Address{}); err != nil {
		// The second dial cannot start, so the hang-up that ended the first is reported.
		i.dialFailed(io.EOF)
		return
	}
	i.connectTCP()
}

// finishDial establishes the connection, unless the server has accepted on terms that this side
// cannot meet.
func (i *id) finishDial(reply *iwarp.Handshake) error {
	statesORD := reply.ORD != iwarp.DepthNotNegotiated
	switch {
	case reply.Markers:
		return errors.New("the server wants MPA markers, which the soft provider lacks")
	case statesORD && reply.ORD > base.MaxReadDepth:
		return fmt.Errorf("the server wants %d READs at once, and soft0 serves %d", reply.ORD, base.MaxReadDepth)
	case i.handshake.request.CRC && !reply.CRC:
		return fmt.Errorf("the server declined the CRC that %s asks for", crcVariable)
	}
	terms := proposedTerms(i.handshake.param)
	terms.CRC = reply.CRC
	terms.SoftPeer = reply.Extension != 0 && reply.Extension <= i.handshake.request.Extension
	terms.Blocks = terms.SoftPeer && reply.Extension >= iwarp.ExtensionBlocks
	terms.Rings = i.agreedRings(reply)
	terms.SendRTR = !terms.SoftPeer
	if reply.Enhanced {
		terms.ORD = uint8(min(reply.IRD, uint16(terms.ORD)))
		if statesORD {
			terms.IRD = uint8(reply.ORD)
		}
	}
	return i.establish(terms, reply.PrivateData)
}

// dialFailed reports err with the event and status that siw would give.
func (i *id) dialFailed(err error) {
	errno, _ := errors.AsType[unix.Errno](err)
	var event provider.Event
	switch {
	case errno == unix.ECONNREFUSED:
		event = provider.Event{Type: provider.EventRejected, Status: eventStatus(errno)}
	case isHangUp(err):
		event = provider.Event{Type: provider.EventRejected, Status: eventStatus(unix.ECONNRESET), Cause: errNoReply}
	case errno == unix.ETIMEDOUT, errno == unix.EHOSTUNREACH, errno == unix.ENETUNREACH:
		event = provider.Event{Type: provider.EventUnreachable, Status: eventStatus(errno), Cause: err}
	case errno != 0:
		event = provider.Event{Type: provider.EventConnectError, Status: eventStatus(errno), Cause: err}
	default:
		event = provider.Event{Type: provider.EventConnectError, Status: eventStatus(unix.EINVAL), Cause: err}
	}
	i.endAttempt(event)
}

// abandonDial takes the socket of a dial that is being given up, and keeps it open until the server
// answers or has had time to accept it. The reason is that a siw listener closes itself if a client
// hangs up before it has been accepted from the kernel's queue. On an id that is not dialling,
// abandonDial does nothing.
func (i *id) abandonDial() {
	if i.state != connecting || !i.reliable() {
		return
	}
	if _, err := unix.Getpeername(i.fd); err != nil {
		// TCP has not connected, so the server has nothing in its queue.
		return
	}
	connectedAt := i.handshake.sent
	if connectedAt.IsZero() {
		connectedAt = time.Now()
	}
	deadline := connectedAt.Add(i.manager.Timeouts.ServerAccept)
	i.pump.Forget(i.fd)
	socket := os.NewFile(uintptr(i.fd), "abandoned dial")
	i.fd = sock.None
	go func() {
		defer socket.Close()
		if err := socket.SetReadDeadline(deadline); err == nil {
			_, _ = socket.Read(make([]byte, 1)) // Any outcome ends the wait.
		}
	}()
}
