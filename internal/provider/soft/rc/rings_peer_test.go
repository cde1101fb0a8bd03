//go:build linux

package rc_test

import (
	"encoding/hex"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/shm"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

// role is the side of a connection that an end has. It also indexes the halves of a segment.
type role int

const (
	asClient role = iota
	asServer
)

func (r role) String() string { return [...]string{"client", "server"}[r] }

func (r role) other() role { return 1 - r }

// addr is the address that a role has on a socket pair.
func (r role) addr() netip.AddrPort {
	return netip.AddrPortFrom(sock.Loopback4(), 1000+uint16(r))
}

func eachRole(t *testing.T, test func(t *testing.T, r role)) {
	for _, r := range []role{asClient, asServer} {
		t.Run(r.String(), func(t *testing.T) { test(t, r) })
	}
}

// newSocketPair stands in for a TCP connection. It takes no port, and holds only a few frames.
func newSocketPair(t testing.TB) [2]int {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	for _, fd := range fds {
		sock.SetOption(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 32<<10)
	}
	return fds
}

// startStream gives e a new id and a QP with that configuration, and connects them to one half of a
// socket pair. It adds to terms what a handshake on one host would have settled.
func startStream(e *softtest.End, config provider.QPConfig, fd int, r role, terms rc.Terms) {
	e.ID = softtest.Own(e.Events.NewID(provider.SpaceTCP))(e.T)
	e.QP = softtest.Own(e.PD.NewQP(config))(e.T)
	terms.SoftPeer = true
	terms.IRD, terms.ORD = 4, 4
	terms.RNRRetries = rc.UnlimitedRetries
	terms.IsServer = r == asServer
	terms.Ends = rc.Ends{Local: r.addr(), Remote: r.other().addr()}
	connection := rc.Connection{Owner: e.ID.(rc.Owner), FD: fd, Terms: terms}
	require.NoError(e.T, e.QP.(*rc.QP).Connect(connection, func() {}))
}

// These describe a segment apart from package shm, because peers of other versions rely on them.
const (
	controlStride = 2048
	writtenAt     = 0
	readAt        = 128
	wantsAt       = 256
	ringsAt       = 2 * controlStride

	sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
	lastSeals = unix.F_SEAL_FUTURE_WRITE | unix.F_SEAL_SEAL
)

// ringPeer plays the peer of a real QP step by step, and need not keep to the rules.
type ringPeer struct {
	*softtest.Peer
	// subject is the real end.
	subject  *softtest.End
	role     role
	sequence iwarp.Sequence

	invitation iwarp.RingStep
	// fds has the segment, the client's doorbell and the server's.
	fds     []int
	segment []byte
	// written counts the bytes that have been put in the peer's own ring.
	written uint64
}

// newRingPeer connects a new QP, which has the role r and shares the queues of shared, to a peer.
func newRingPeer(t *testing.T, shared *softtest.End, r role) *ringPeer {
	subject := *shared
	subject.T = t
	fds := newSocketPair(t)
	file := os.NewFile(uintptr(fds[1]), "peer")
	conn, err := net.FileConn(file)
	require.NoError(t, file.Close())
	p := &ringPeer{Peer: softtest.NewPeer(t, conn, err), subject: &subject, role: r.other()}
	startStream(&subject, subject.Config(provider.RC), fds[0], r, rc.Terms{Rings: rc.RingsAlways})
	return p
}

// own has a descriptor closed when the test ends.
func (p *ringPeer) own(fd int, err error) int {
	require.NoError(p.T, err)
	p.T.Cleanup(func() { sock.Close(fd) })
	return fd
}

// frame returns the peer's next message, as one frame.
func (p *ringPeer) frame(op iwarp.Opcode, payload []byte) []byte {
	header := iwarp.Header{Opcode: op, Last: true}
	p.sequence.Number(&header)
	return iwarp.AppendFrame(nil, header, payload, p.CRC)
}

func (p *ringPeer) stepFrame(step iwarp.RingStep) []byte {
	return p.frame(iwarp.OpRingStep, step.Append(nil))
}

func (p *ringPeer) sendStep(kind iwarp.RingStepKind) {
	p.Write(p.stepFrame(iwarp.RingStep{Kind: kind}))
}

func (p *ringPeer) decline(reason provider.Carrier) {
	p.Write(p.stepFrame(iwarp.RingStep{Kind: iwarp.RingDecline, Reason: uint8(reason)}))
}

func (p *ringPeer) awaitStep(want iwarp.RingStepKind) iwarp.RingStep {
	p.T.Helper()
	step := p.Segment(iwarp.OpRingStep).RingStep()
	require.Equal(p.T, want, step.Kind, "reason %d", step.Reason)
	return step
}

func (p *ringPeer) awaitDecline(want provider.Carrier) {
	p.T.Helper()
	require.Equal(p.T, want, provider.Carrier(p.awaitStep(iwarp.RingDecline).Reason))
	p.subject.AwaitCarrier(want)
}

// requireDelivery checks that a message which write sends reaches the subject.
func (p *ringPeer) requireDelivery(write func(frame []byte)) {
	p.T.Helper()
	const message = "still here"
	clear(p.subject.Mem[:len(message)])
	p.subject.Receive(0, len(message))
	write(p.frame(iwarp.OpSend, []byte(message)))
	p.subject.Success()
	require.Equal(p.T, message, string(p.subject.Mem[:len(message)]))
}

// awaitEnd waits for the subject's connection to end, and returns the cause.
func (p *ringPeer) awaitEnd() error {
	p.T.Helper()
	return p.subject.Event(provider.EventDisconnected).Cause
}

func (p *ringPeer) mailbox() *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@rdmaloop/" + hex.EncodeToString(p.invitation.Name[:])}
}

func (p *ringPeer) newDatagramSocket() int {
	return p.own(unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0))
}

// newMemfd returns shared memory that has all of its pages, and those seals.
func (p *ringPeer) newMemfd(size, seals int) int {
	fd := p.own(unix.MemfdCreate("peer", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING))
	_, err := unix.Pwrite(fd, make([]byte, size), 0)
	require.NoError(p.T, err)
	p.seal(fd, seals)
	return fd
}

func (p *ringPeer) seal(fd, seals int) {
	_, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	require.NoError(p.T, err)
}

func (p *ringPeer) newDoorbell() int {
	return p.own(unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK))
}

// makeRings waits for the invitation, and makes what an honest client would send.
func (p *ringPeer) makeRings() {
	p.invitation = p.awaitStep(iwarp.RingInvite)
	p.fds = []int{p.newMemfd(shm.SegmentSize, sizeSeals), p.newDoorbell(), p.newDoorbell()}
	p.mapSegment()
}

func (p *ringPeer) mapSegment() {
	segment, err := unix.Mmap(p.fds[0], 0, shm.SegmentSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(p.T, err)
	p.T.Cleanup(func() { assert.NoError(p.T, unix.Munmap(segment)) })
	p.segment = segment
}

// post puts a datagram in the subject's mailbox.
func (p *ringPeer) post(data []byte, fds ...int) {
	require.NoError(p.T, unix.Sendmsg(p.newDatagramSocket(), data, unix.UnixRights(fds...), p.mailbox(), 0))
}

func (p *ringPeer) offer() {
	p.post(p.invitation.Secret[:], p.fds...)
	p.sendStep(iwarp.RingOffer)
}

// newInvitation names a mailbox that no other test has, and does not open it.
func (p *ringPeer) newInvitation() iwarp.RingStep {
	p.invitation = iwarp.RingStep{Kind: iwarp.RingInvite, Server: asServer.addr(), Client: asClient.addr()}
	_, err := unix.Getrandom(p.invitation.Name[:], 0)
	require.NoError(p.T, err)
	return p.invitation
}

// invite opens a mailbox, invites the subject to it, and returns its descriptor.
func (p *ringPeer) invite() (mailbox int) {
	invitation := p.newInvitation()
	mailbox = p.newDatagramSocket()
	require.NoError(p.T, unix.Bind(mailbox, p.mailbox()))
	p.Write(p.stepFrame(invitation))
	return mailbox
}

// fetchRings invites the subject, and maps the rings that it offers. It adds no seal.
func (p *ringPeer) fetchRings() {
	mailbox := p.invite()
	p.awaitStep(iwarp.RingOffer)
	control := make([]byte, unix.CmsgSpace(3*4))
	_, size, _, _, err := unix.Recvmsg(mailbox, make([]byte, 16), control, unix.MSG_CMSG_CLOEXEC)
	require.NoError(p.T, err)
	messages, err := unix.ParseSocketControlMessage(control[:size])
	require.NoError(p.T, err)
	p.fds, err = unix.ParseUnixRights(&messages[0])
	for _, fd := range p.fds {
		p.own(fd, err)
	}
	p.mapSegment()
}

// prepareToSwitch takes the honest steps that come before the peer's RingSwitch.
func (p *ringPeer) prepareToSwitch() {
	if p.role == asClient {
		p.makeRings()
		p.offer()
		p.awaitStep(iwarp.RingSwitch)
	} else {
		p.fetchRings()
		p.seal(p.fds[0], lastSeals)
	}
}

// pair takes the honest steps that move both directions to rings.
func (p *ringPeer) pair() {
	p.prepareToSwitch()
	p.sendStep(iwarp.RingSwitch)
	if p.role == asServer {
		p.awaitStep(iwarp.RingSwitch)
	}
	for deadline := time.Now().Add(softtest.Timeout); p.subject.Carrier() != provider.CarrierSharedMemory; {
		require.True(p.T, time.Now().Before(deadline), "the carrier is %q", p.subject.Carrier())
		p.serveSubject()
	}
}

// serveSubject has the subject act on all that has arrived.
func (p *ringPeer) serveSubject() {
	e := p.subject.QP.(*rc.QP).RecvEngine()
	for busy := true; busy; {
		busy = e.ServeReady()
	}
}

// word returns one of the control words that r writes.
func (p *ringPeer) word(r role, offset int) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&p.segment[int(r)*controlStride+offset]))
}

// ring returns the ring that r writes.
func (p *ringPeer) ring(r role) []byte { return p.segment[ringsAt+int(r)*shm.RingSize:][:shm.RingSize] }

// stage copies data to the peer's ring, and does not publish it.
func (p *ringPeer) stage(data []byte) {
	ring := p.ring(p.role)
	n := copy(ring[p.written%shm.RingSize:], data)
	copy(ring, data[n:])
	p.written += uint64(len(data))
}

// claim sets one of the peer's control words, and wakes the subject.
func (p *ringPeer) claim(offset int, value uint64) {
	p.word(p.role, offset).Store(value)
	shm.Doorbell(p.fds[1+p.role.other()]).Ring()
}

// put sends data through the peer's ring.
func (p *ringPeer) put(data []byte) {
	p.stage(data)
	p.claim(writtenAt, p.written)
}
