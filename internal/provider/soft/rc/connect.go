//go:build linux

package rc

import (
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// UnlimitedRetries is the retry count that means to wait for ever.
	UnlimitedRetries = 7

	// A silent foreign server gets the opening WRITE up to rtrRepeats more times. Each interval is
	// rtrBackoff times as long as the last.
	rtrRepeats = 3
	rtrBackoff = 3
)

// ErrNotConnectable is the error for a QP that cannot take a connection.
var ErrNotConnectable = errs.Invalid("the QP is closed, has failed, is connected already or is not RC")

// Terms are what a handshake has settled.
type Terms struct {
	// CRC means that every frame carries a checksum.
	CRC bool
	// SoftPeer means that the peer runs this provider too.
	SoftPeer bool
	// IRD and ORD are how many READs and atomics this side serves, and issues, at once.
	IRD, ORD uint8
	// Retries and RNRRetries are from this side's ConnParam.
	Retries, RNRRetries uint8
	// SendDelay is how long this side waits for the peer's first frame before it sends its own.
	SendDelay time.Duration
	// SendRTR has this side open with an empty WRITE, which says that it is ready to receive.
	SendRTR bool
	// SkipRTR means that the peer opens with an empty SEND, which takes no receive.
	SkipRTR bool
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
	s.socket.init(c.FD, s, q)
	if err := s.socket.Want(sys.Readable); err != nil {
		s.socket.Stop()
		return err
	}
	s.segmentSize = s.chooseSegmentSize()
	q.stream = s
	q.ForeignPeer.Store(!c.Terms.SoftPeer)
	setConnectedAttrs(&q.Attr, &c)
	established()

	switch {
	case s.terms.SendDelay > 0:
		s.openingAlarm.Set(s.terms.SendDelay, &q.Mutex, func() {
			s.terms.SendDelay = 0
			q.Advance()
		})
	case s.terms.SendRTR:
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

// sendRTR sends an empty WRITE now. Until the peer sends something, it repeats that up to repeats
// times, the first of them after interval.
func (s *stream) sendRTR(interval time.Duration, repeats int) {
	s.terms.SendRTR = true
	if repeats > 0 {
		s.openingAlarm.Set(interval, &s.qp.Mutex, func() { s.sendRTR(rtrBackoff*interval, repeats-1) })
	}
	s.qp.Advance()
}

// FailUnlessConnected flushes a QP whose handshake has failed. It spares a QP that another id has
// connected in the meantime.
func (q *QP) FailUnlessConnected() {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if q.stream == nil {
		q.Fail(nil)
	}
}

// Disconnect ends the QP's stream in good order and flushes the QP, if that stream is owner's.
func (q *QP) Disconnect(owner Owner) {
	q.Mutex.Lock()
	defer q.Mutex.Unlock()
	if q.stream != nil && q.stream.owner == owner {
		q.Fail(nil)
	}
}
