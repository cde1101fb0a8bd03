//go:build linux

package soft

import (
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// maxPayload fits an FPDU, and one TCP segment on loopback.
	maxPayload = 65408
	// Messages that wait for a receive are kept up to these sizes. Then TCP holds the sender back.
	heldPerStream = 1 << 20
	heldPerDevice = 256 << 20
	// unlimitedRetries is the RNR retry count that waits for ever.
	unlimitedRetries = 7
)

// terms are what a handshake settled.
type terms struct {
	crc bool
	// soft says that the peer is this provider too.
	soft     bool
	ird, ord uint8
	// retries and rnrRetries are this side's ConnParam.
	retries, rnrRetries uint8
	// silence is how long to wait for the peer's first frame before sending.
	silence time.Duration
	// sendRTR opens with an empty WRITE, and skipRTR expects an empty SEND that takes no receive.
	sendRTR, skipRTR bool
}

// stream is an RC QP's connection. The QP's lock guards it.
type stream struct {
	q    *qp
	id   *id
	sock watched
	terms
	transmitter
	receiver
	// opening times the silence or the nudges, stall an unfinished message, and rnr a held one.
	opening, stall, rnr alarm
}

// connect gives q the socket, and tells the id before anything else can.
func (q *qp) connect(owner *id, fd int, t terms, established provider.Event) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.connectable(); err != nil {
		return err
	}
	s := &stream{q: q, id: owner, sock: watched{fd: fd}, terms: t}
	if err := s.sock.want(sys.Readable, q, s); err != nil {
		s.sock.unwatch(q)
		return err
	}
	s.segmentSize = maxPayload
	if mss, err := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_MAXSEG); err == nil && !t.soft {
		s.segmentSize = min(max(mss-iwarp.MaxOverhead, 128)&^3, maxPayload)
	}
	q.stream = s
	q.foreignPeer.Store(!t.soft)
	a := &q.attr
	a.State, a.Port, a.Access, a.ResponderResources, a.InitiatorDepth = provider.StateRTS, 1, remoteAccess, t.ird, t.ord
	a.RetryCount, a.RNRRetryCount, a.ACKTimeout, a.Path = t.retries, t.rnrRetries, owner.ackTimeout, owner.path(owner.route.Remote.Addr())
	owner.report(established)
	if t.silence > 0 {
		s.opening.set(t.silence, &q.mu, func() { s.silence = 0; q.advance() })
	} else if t.sendRTR {
		s.nudge(q.dev.timeouts.nudge, 3)
	}
	return nil
}

func (q *qp) connectable() error {
	if q.closed || q.ud != nil || q.stream != nil || q.attr.State == provider.StateError {
		return invalid("the QP is closed, has failed, is connected already or is not RC")
	}
	return nil
}

// nudge sends an empty WRITE now, and again until the peer has sent something.
func (s *stream) nudge(interval time.Duration, more int) {
	s.sendRTR = true
	if more > 0 {
		s.opening.set(interval, &s.q.mu, func() { s.nudge(3*interval, more-1) })
	}
	s.q.advance()
}

func (s *stream) open() bool { return s.q.stream == s }

func (s *stream) ready(events sys.Readiness, e *engine) {
	s.q.mu.Lock()
	defer s.q.mu.Unlock()
	if !s.open() {
		return
	}
	if events&^sys.Readable != 0 {
		s.blocked = false
	}
	if events&^sys.Writable != 0 && s.sock.interest&sys.Readable != 0 {
		e.bytesRead += s.read(e.scratch)
	}
	s.q.advance()
}

func (s *stream) advance() {
	if s.replay(); !s.open() {
		return
	}
	if !s.ended && !s.broken {
		s.transmit()
	}
	if s.retire(); !s.open() {
		return
	}
	if s.ended && s.held.len() == 0 {
		s.q.fail(s.endCause)
		return
	}
	if s.held.len() > 0 && (s.ended || s.broken) {
		s.abandonSends()
	}
	var interest sys.Readiness
	if !s.ended && !s.heldEnough() {
		interest = sys.Readable
	}
	if s.blocked && !s.ended && !s.broken {
		interest |= sys.Writable
	}
	if err := s.sock.want(interest, s.q, s); err != nil {
		s.q.fail(err)
	} else if s.unfinished() && !s.stall.running() {
		s.watchForStall()
	}
}

func (s *stream) heldEnough() bool {
	return s.held.len() >= heldPerStream || s.held.len() > 0 && s.q.dev.heldBytes.Load() >= heldPerDevice
}

// unfinished reports whether the peer owes the rest of a message that this side is ready for.
func (s *stream) unfinished() bool {
	return s.sock.interest&sys.Readable != 0 && s.midMessage()
}

func (s *stream) midMessage() bool {
	return s.partial.len() > 0 || s.landing.left > 0 || s.arrivals.MidMessage() || s.responseOffset > 0
}

func (s *stream) watchForStall() {
	mark, limit := s.progress, s.q.dev.timeouts.stall
	s.stall.set(limit, &s.q.mu, func() {
		switch unread, _ := unix.IoctlGetInt(s.sock.fd, unix.SIOCINQ); {
		case !s.unfinished():
		case s.progress != mark || unread > 0:
			s.watchForStall()
		default:
			s.violated(fmt.Errorf("the peer stopped in the middle of a message for %v: %w", limit, unix.ETIMEDOUT), nil)
		}
	})
}

// hungUp notes the end of the peer's bytes. The QP fails once the held messages are delivered.
func (s *stream) hungUp(errno unix.Errno) {
	s.ended = true
	if errno != 0 {
		s.failed(errno)
	} else if s.endCause == nil && s.midMessage() {
		s.endCause = fmt.Errorf("the peer closed the connection in the middle of a message: %w", io.ErrUnexpectedEOF)
	}
}

func (s *stream) failed(errno unix.Errno) {
	s.endCause = fmt.Errorf("the TCP connection failed: %w", errno)
}

// violated ends the connection, and tells the peer why if TCP has room. Culprit may be nil.
func (s *stream) violated(cause error, culprit []byte) {
	if !s.ended && !s.broken {
		// What the peer asked for before it erred is still owed.
		s.transmit()
	}
	fault, event := iwarp.FaultLocal, provider.AsyncQPFatal
	if errors.As(cause, &fault) && fault.Protection() {
		event = provider.AsyncQPAccessError
	} else if fault == iwarp.FaultStream {
		event = provider.AsyncQPRequestError
	}
	s.terminate(fault, culprit)
	s.completeWritten()
	s.q.raise(event)
	s.q.fail(fmt.Errorf("this side ended the connection: %w", cause))
}

func (s *stream) terminate(fault iwarp.Fault, culprit []byte) {
	if s.unsent.len() == 0 {
		header := iwarp.Header{Opcode: iwarp.OpTerminate, Last: true, MSN: 1}
		_, _ = rawSend(s.sock.fd, iwarp.AppendFrame(nil, header, iwarp.AppendTerminate(nil, fault, culprit), s.crc), 0)
	}
}

// terminated ends the connection at the peer's word, and blames the oldest request if it fits the fault.
func (s *stream) terminated(fault iwarp.Fault) {
	s.completeWritten()
	if s.q.sends.Len() > 0 {
		w := s.q.sends.At(0)
		w.status = blame(w.Opcode, fault)
	}
	s.q.fail(fmt.Errorf("the peer ended the connection: %w", fault))
}

func blame(op provider.Opcode, fault iwarp.Fault) provider.Status {
	write := op == provider.OpWrite || op == provider.OpWriteImmediate
	tagged := fault == iwarp.FaultTaggedSTag || fault == iwarp.FaultTaggedBounds || fault == iwarp.FaultTaggedWrap
	switch {
	case write && tagged, op.AwaitsAnswer() && fault.Protection() && !tagged:
		return provider.StatusRemoteAccess
	case op.AwaitsAnswer() && fault == iwarp.FaultStream, !op.AwaitsAnswer() && !write && fault == iwarp.FaultTooLong:
		return provider.StatusRemoteInvalidRequest
	case !op.AwaitsAnswer() && fault == iwarp.FaultNoBuffer:
		return provider.StatusRNRRetryExceeded
	}
	return provider.StatusFlushed
}

// close passes the socket to the id, which sees the last bytes out.
func (s *stream) close(cause error) {
	s.opening.stop()
	s.stall.stop()
	s.rnr.stop()
	s.sock.unwatch(s.q)
	s.q.dev.heldBytes.Add(-int64(s.held.len()))
	s.held.clear()
	s.partial.clear()
	s.unsent.clear()
	s.id.disconnected(s.sock.fd, cause)
}
