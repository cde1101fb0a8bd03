//go:build linux

package rc

import (
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// UnlimitedRetries is the retry count that means to wait for ever.
	UnlimitedRetries = 7

	// A client whose server runs another iWARP stack opens with an empty WRITE, the
	// ready-to-receive (RTR) message. Linux's siw can overlook what arrives just after its reply,
	// until more comes. So the client repeats the WRITE until the server has sent something, up to
	// rtrRepeats times. Each interval is rtrBackoff times as long as the one before.
	rtrRepeats = 3
	rtrBackoff = 3
)

// ErrNotConnectable is the error for a QP that cannot take a connection.
var ErrNotConnectable = errs.Invalid("the QP is closed, has failed, is connected already or is not RC")

// Terms are what a handshake has settled. They do not change afterwards.
type Terms struct {
	// CRC means that every frame carries a checksum.
	CRC bool
	// SoftPeer means that the peer runs this provider too.
	SoftPeer bool
	// IRD and ORD are how many READs and atomics this side serves, and issues, at once.
	IRD, ORD uint8
	// Retries and RNRRetries are from this side's ConnParam.
	Retries, RNRRetries uint8
	// SendDelay keeps this side from sending until the peer's first frame has come, or until this
	// long has passed. With 0, this side may send at once.
	SendDelay time.Duration
	// SendRTR has this side open with an empty WRITE, which says that it is ready to receive.
	SendRTR bool
	// SkipRTR means that the peer's RTR message is an empty SEND. It is skipped, and takes no
	// receive.
	SkipRTR bool
	// Blocks means that both sides take lists of blocks.
	Blocks bool
	// Rings is RingsNever unless both sides can have shared rings.
	Rings RingPolicy
	// IsServer means that this side accepted the connection.
	IsServer bool
	Ends     Ends
}

// Ends are the addresses of a TCP connection, as this side sees them.
type Ends struct{ Local, Remote netip.AddrPort }

// SameHost reports whether the addresses show that the connection does not leave its network
// namespace.
func (e Ends) SameHost() bool {
	local, remote := e.Local.Addr(), e.Remote.Addr()
	return local == remote || local.IsLoopback() || remote.IsLoopback()
}

// Owner is the CM id behind a stream. Its methods are called with the QP's Mutex held.
type Owner interface {
	// StreamEnded gives the socket back. The cause is nil for an orderly end.
	StreamEnded(fd int, cause error)
}

// Connection is a socket whose handshake is over, with all that a QP needs to know about it.
type Connection struct {
	Owner Owner
	// FD is the socket. If Connect succeeds, the QP owns it until it calls Owner.StreamEnded.
	FD    int
	Terms Terms
	// Path and ACKTimeout are only for Query to report.
	Path       provider.AHAttr
	ACKTimeout uint8
}

// EnterInit moves a new QP to INIT, as rdma_create_qp does.
func (q *QP) EnterInit() {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	q.Attr.State = provider.StateInit
	q.Attr.Port = base.Port
}

// CheckConnectable returns ErrNotConnectable if Connect would refuse the QP now.
func (q *QP) CheckConnectable() error {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	return q.checkConnectableLocked()
}

func (q *QP) checkConnectableLocked() error {
	if q.Halted() || q.stream != nil {
		return ErrNotConnectable
	}
	return nil
}

// Connect starts a stream on c, and moves the QP to RTS. It calls established with the Mutex held,
// so that the owner can announce the connection before anything arrives on it or ends it.
func (q *QP) Connect(c Connection, established func()) error {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if err := q.checkConnectableLocked(); err != nil {
		return err
	}
	s := &stream{qp: q, owner: c.Owner, terms: c.Terms}
	s.sendsDelayed = c.Terms.SendDelay > 0
	s.rtrDue = c.Terms.SendRTR
	s.awaitsRTR = c.Terms.SkipRTR
	s.socket.init(c.FD, s, q)
	if err := s.socket.Want(sys.Readable); err != nil {
		s.socket.Stop()
		return err
	}
	s.segmentSize = s.chooseSegmentSize()
	q.stream = s
	q.ForeignPeer.Store(!c.Terms.SoftPeer)
	setConnectedAttrs(&q.Attr, &c)
	s.beginPairing()
	established()

	switch {
	case s.sendsDelayed:
		s.openingAlarm.Set(s.terms.SendDelay, &q.Mutex, func() {
			s.sendsDelayed = false
			q.Advance()
		})
	case s.rtrDue:
		s.sendRTR(q.service.Timeouts.RepeatRTR, rtrRepeats)
	}
	return nil
}

func setConnectedAttrs(attr *provider.QPAttr, c *Connection) {
	attr.State = provider.StateRTS
	attr.Port = base.Port
	attr.Access = provider.AccessRemote
	attr.ResponderResources = c.Terms.IRD
	attr.InitiatorDepth = c.Terms.ORD
	attr.RetryCount = c.Terms.Retries
	attr.RNRRetryCount = c.Terms.RNRRetries
	attr.ACKTimeout = c.ACKTimeout
	attr.Path = c.Path
}

// sendRTR marks the empty WRITE as due and advances the QP, which frames and writes it. If any
// repeats are left, it sets an alarm to do the same after interval. handleSegment stops that alarm
// when the peer's first frame arrives.
func (s *stream) sendRTR(interval time.Duration, repeats int) {
	s.rtrDue = true
	if repeats > 0 {
		s.openingAlarm.Set(interval, &s.qp.Mutex, func() { s.sendRTR(rtrBackoff*interval, repeats-1) })
	}
	s.qp.Advance()
}

// FailUnlessConnected flushes a QP whose handshake has failed. It spares a QP that another id has
// connected in the meantime. It takes no cause, because the id reports that in its own event.
func (q *QP) FailUnlessConnected() {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if q.stream == nil {
		q.MoveToError()
	}
}

// Disconnect ends the QP's stream in good order, and flushes the QP as rdma_disconnect does. It
// does nothing unless owner is the id that connected the stream.
func (q *QP) Disconnect(owner Owner) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if q.stream != nil && q.stream.owner == owner {
		q.MoveToError()
	}
}
