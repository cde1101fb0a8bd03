//go:build linux

package soft

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// crcVariable, set to 1, has this side ask for a CRC on every frame.
	crcVariable = "RDMALOOP_SOFT_CRC"
	// deepest stands for the device's limit in a READ depth.
	deepest = 0xff
)

// handshake is an RC id's MPA exchange.
type handshake struct {
	deadline alarm
	received []byte
	// request is ours or the client's, and param what Connect was given.
	request iwarp.Handshake
	param   provider.ConnParam
	// sent is when our request left, and zero before that.
	sent time.Time
}

func wantCRC() bool { return os.Getenv(crcVariable) == "1" }

// read takes what has arrived of the peer's frame, and not a byte more.
func (h *handshake) read(fd int, reply bool) (frame iwarp.Handshake, whole bool, err error) {
	for {
		frame, missing, err := iwarp.ParseHandshake(h.received, reply)
		if missing == 0 {
			return frame, err == nil, err
		}
		have := len(h.received)
		h.received = slices.Grow(h.received, missing)
		n, errno := rawRecv(fd, h.received[have:have+missing], 0)
		switch h.received = h.received[:have+n]; {
		case transient(errno):
			return frame, false, nil
		case errno != 0:
			return frame, false, errno
		case n == 0:
			return frame, false, io.EOF
		}
	}
}

// sendHandshake needs one write, since a new socket has room for any handshake.
func sendHandshake(fd int, frame *iwarp.Handshake) error {
	data := frame.Append(nil)
	if n, errno := rawSend(fd, data, unix.MSG_EOR); errno != 0 {
		return errno
	} else if n < len(data) {
		return syscall.ENOBUFS
	}
	return nil
}

func checkPrivateData(data []byte, limit int) error {
	return checkRange("the size of the private data", len(data), 0, limit)
}

// prepare checks param, fills in its depths and finds the QP to connect.
func (i *id) prepare(param *provider.ConnParam) (*qp, error) {
	for _, depth := range []*uint8{&param.ResponderResources, &param.InitiatorDepth} {
		if *depth == deepest {
			*depth = maxReadDepth
		} else if err := checkRange("a READ depth", int(*depth), 0, maxReadDepth); err != nil {
			return nil, err
		}
	}
	if err := checkPrivateData(param.PrivateData, iwarp.MaxPrivateData); err != nil {
		return nil, err
	}
	q := i.qp
	if q == nil {
		if q = i.dev.findQP(param.QP); q == nil {
			return nil, invalid("the id has no QP, and soft0 has none numbered %d", param.QP)
		}
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return q, q.connectable()
}

func (i *id) Connect(param provider.ConnParam) error {
	return i.locked(func() error {
		switch {
		case i.state != routeResolved:
			return invalid("an id connects once, after its route is resolved")
		case i.route.Remote.Addr().IsMulticast():
			return invalid("%v is a group, which is joined and not connected to", i.route.Remote.Addr())
		case !i.reliable():
			return i.startLookup(param)
		}
		return i.dial(param)
	})
}

func (i *id) dial(param provider.ConnParam) error {
	q, err := i.prepare(&param)
	if err != nil {
		return err
	}
	i.applyTOS()
	// Peer-to-peer mode is left out: siw crashes its kernel if a client in that mode leaves before its first frame.
	h := &handshake{param: param, request: iwarp.Handshake{
		Revision: 2, Enhanced: true, CRC: wantCRC(), Extension: iwarp.ExtensionVersion,
		IRD: uint16(param.ResponderResources), ORD: uint16(param.InitiatorDepth), PrivateData: slices.Clone(param.PrivateData),
	}}
	i.state, i.carrier, i.handshake = connecting, q, h
	limit := i.dev.timeouts.reply
	h.deadline.set(limit, &i.dev.cm, func() {
		cause := fmt.Errorf("no answer to a TCP connect in %v", limit)
		if !h.sent.IsZero() {
			cause = fmt.Errorf("no MPA reply in %v: the server has not answered the request, or does not speak iWARP", limit)
		}
		i.endAttempt(provider.Event{Type: provider.EventUnreachable, Status: status(unix.ETIMEDOUT), Cause: cause})
	})
	i.connectTCP()
	return nil
}

// connectTCP starts the TCP connection, on which the request leaves as soon as it can.
func (i *id) connectTCP() {
	err := unix.Connect(i.fd, i.peer)
	if err == nil || errors.Is(err, unix.EINPROGRESS) {
		i.setRoute(netip.AddrPortFrom(i.route.Local.Addr(), localAddrOf(i.fd).Port()), i.route.Remote)
		err = i.watchAttempt(sys.Writable, i.continueDial)
	}
	if err != nil {
		i.dialFailed(err)
		return
	}
	i.continueDial()
}

// redialPeerToPeer asks again, of a server that has hung up without a word. Intel's NICs do so unless
// a request is in peer-to-peer mode. The socket is used again, which keeps the dial in its network namespace.
func (i *id) redialPeerToPeer() {
	h := i.handshake
	h.request.PeerToPeer, h.request.RTRWrite, h.sent = true, true, time.Time{}
	i.pump.forget(i.fd)
	// Connecting to no address at all disconnects a TCP socket.
	nowhere := unix.RawSockaddr{Family: unix.AF_UNSPEC}
	_, _, errno := unix.Syscall(unix.SYS_CONNECT, uintptr(i.fd), uintptr(unsafe.Pointer(&nowhere)), unsafe.Sizeof(nowhere))
	if errno != 0 {
		i.dialFailed(io.EOF)
		return
	}
	i.connectTCP()
}

// isHangUp reports whether a socket's error means that the peer has closed it.
func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}

func (i *id) applyTOS() {
	if i.tos != 0 {
		setTOS(i.fd, i.tos)
	}
}

// watchAttempt runs step when the socket is ready, for as long as this handshake or lookup lasts.
func (i *id) watchAttempt(want sys.Readiness, step func()) error {
	h, l := i.handshake, i.lookup
	return i.pump.watch(i.fd, want, func() {
		i.dev.cm.Lock()
		defer i.dev.cm.Unlock()
		if i.handshake == h && i.lookup == l && i.state != requested {
			step()
		}
	})
}

func (i *id) continueDial() {
	h := i.handshake
	if h.sent.IsZero() {
		if err := sendHandshake(i.fd, &h.request); err == nil {
			h.sent = time.Now()
			i.pump.rewatch(i.fd, sys.Readable)
		} else if !errors.Is(err, unix.EAGAIN) {
			i.dialFailed(err)
		}
		return
	}
	switch reply, whole, err := h.read(i.fd, true); {
	case isHangUp(err) && len(h.received) == 0 && !h.request.PeerToPeer:
		i.redialPeerToPeer()
	case err != nil:
		i.dialFailed(err)
	case !whole:
	case reply.Reject:
		i.endAttempt(provider.Event{Type: provider.EventRejected, Status: status(unix.ECONNRESET), Conn: provider.ConnParam{PrivateData: reply.PrivateData}})
	case reply.Markers:
		i.dialFailed(errors.New("the server wants MPA markers, which the soft provider lacks"))
	case reply.ORD > maxReadDepth && reply.ORD != iwarp.DepthNotNegotiated:
		i.dialFailed(fmt.Errorf("the server wants %d READs at once, and soft0 serves %d", reply.ORD, maxReadDepth))
	default:
		i.finishDial(&reply)
	}
}

func (i *id) finishDial(reply *iwarp.Handshake) {
	h := i.handshake
	t := termsOf(h.param)
	t.crc, t.soft = reply.CRC, reply.Extension == iwarp.ExtensionVersion
	t.sendRTR = !t.soft
	if reply.Enhanced {
		if t.ord = uint8(min(reply.IRD, uint16(t.ord))); reply.ORD != iwarp.DepthNotNegotiated {
			t.ird = uint8(reply.ORD)
		}
	}
	if h.request.CRC && !reply.CRC {
		i.dialFailed(fmt.Errorf("the server declined the CRC that %s asks for", crcVariable))
	} else if err := i.establish(t, reply.PrivateData); err != nil {
		i.dialFailed(err)
	}
}

func termsOf(param provider.ConnParam) terms {
	return terms{ird: param.ResponderResources, ord: param.InitiatorDepth, retries: param.RetryCount, rnrRetries: param.RNRRetryCount}
}

// establish hands the socket to the QP.
func (i *id) establish(t terms, privateData []byte) error {
	i.pump.forget(i.fd)
	event := provider.Event{Type: provider.EventEstablished, Conn: peerParam(t.ird, t.ord, privateData)}
	if err := i.carrier.connect(i, i.fd, t, event); err != nil {
		return err
	}
	i.state, i.fd = connected, noSocket
	i.stopAttempt()
	return nil
}

// peerParam fills in the retry counts, which iWARP does not carry, with what TCP amounts to.
func peerParam(ird, ord uint8, privateData []byte) provider.ConnParam {
	return provider.ConnParam{
		PrivateData: privateData, ResponderResources: ird, InitiatorDepth: ord,
		RetryCount: unlimitedRetries, RNRRetryCount: unlimitedRetries,
	}
}

// dialFailed reports err with the event and status that siw gives.
func (i *id) dialFailed(err error) {
	event := provider.Event{Type: provider.EventConnectError, Status: status(unix.EINVAL), Cause: err}
	switch errno, _ := errors.AsType[syscall.Errno](err); {
	case errno == unix.ECONNREFUSED:
		event = provider.Event{Type: provider.EventRejected, Status: status(errno)}
	case isHangUp(err):
		event.Type, event.Status = provider.EventRejected, status(unix.ECONNRESET)
		event.Cause = errors.New("the server closed the connection with no MPA reply: it is shutting down, is out of descriptors, or does not speak iWARP")
	case errno == unix.ETIMEDOUT, errno == unix.EHOSTUNREACH, errno == unix.ENETUNREACH:
		event.Type, event.Status = provider.EventUnreachable, status(errno)
	case errno != 0:
		event.Status = status(errno)
	}
	i.endAttempt(event)
}

// endAttempt ends a handshake or a lookup with event, and flushes an RC QP that awaited it.
func (i *id) endAttempt(event provider.Event) {
	i.stopAttempt()
	i.state = finished
	if q := i.carrier; q != nil {
		q.mu.Lock()
		if q.stream == nil {
			q.fail(nil)
		}
		q.mu.Unlock()
	}
	i.report(event)
}

// stopAttempt releases what a handshake or a lookup holds.
func (i *id) stopAttempt() {
	if i.handshake != nil {
		i.handshake.deadline.stop()
	}
	if i.lookup != nil {
		i.lookup.resend.stop()
	}
	i.handshake, i.lookup = nil, nil
	i.closeSocket()
}

func (i *id) Disconnect() error {
	return i.locked(func() error {
		switch {
		case !i.reliable():
			return invalid("a UD id has no connection")
		case i.state == connecting:
			i.abandonDial()
			i.endAttempt(provider.Event{Type: provider.EventConnectError, Status: status(unix.ECONNABORTED)})
		case i.state < connected:
			return invalid("the id is not connected")
		}
		i.mu.Lock()
		i.parting = true
		i.mu.Unlock()
		i.hangUp()
		return nil
	})
}

func (i *id) AwaitDelivery() {
	i.mu.Lock()
	l := i.lingerer
	i.mu.Unlock()
	if l != nil && l.orderly {
		<-l.told
	}
}

func (i *id) hangUp() {
	if q := i.carrier; q != nil {
		q.mu.Lock()
		defer q.mu.Unlock()
		if q.stream != nil && q.stream.id == i {
			q.fail(nil)
		}
	}
}

// disconnected takes back the socket of a stream that has ended. After
// Disconnect, the event waits until the last bytes are out. The QP's lock is held.
func (i *id) disconnected(fd int, cause error) {
	i.mu.Lock()
	local, remote, parting := i.route.Local.Addr(), i.route.Remote.Addr(), i.parting
	i.mu.Unlock()
	announce := func() { i.report(provider.Event{Type: provider.EventDisconnected, Cause: cause}) }
	if !parting {
		defer announce()
		announce = nil
	}
	l := i.pump.lingerers.start(fd, local == remote || remote.IsLoopback(), &i.dev.timeouts, announce)
	i.mu.Lock()
	defer i.mu.Unlock()
	i.lingerer = l
}
