//go:build linux

package rc

import (
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

var errBadRequest = errors.New("a request had a bad local key, address or length")

// notePeerEnded records that the peer will send no more. The errno is 0 if it closed its socket.
// The QP fails only once the messages that wait for a receive have been delivered.
func (s *stream) notePeerEnded(errno syscall.Errno) {
	s.peerEnded = true
	if errno != 0 {
		s.noteSocketError(errno)
	} else if s.endCause == nil && s.midMessage() {
		s.endCause = fmt.Errorf("the peer closed the connection in the middle of a message: %w", io.ErrUnexpectedEOF)
	}
}

func (s *stream) noteSocketError(errno syscall.Errno) {
	s.endCause = fmt.Errorf("the TCP connection failed: %w", errno)
}

// endIfSendFailed ends the connection if a request or a response cannot be sent. A request with a
// bad key, address or length normally waits until the requests before it have completed. But if its
// region went away while it was being framed, the connection ends at once.
func (s *stream) endIfSendFailed() {
	q := s.qp
	switch {
	case s.pageFaulted:
		q.Raise(provider.AsyncQPFatal)
		q.Fail(memory.ErrGone)
	case s.regionLost && s.responding:
		s.abort(iwarp.FaultSTag)
	case s.regionLost, q.Sends.Len() > 0 && q.Sends.At(0).Status != provider.StatusSuccess:
		s.sendTerminate(iwarp.FaultLocal, nil)
		q.Fail(errBadRequest)
	}
}

// abort ends the connection from this side, and tells the peer why.
func (s *stream) abort(cause error) { s.abortForFrame(cause, nil) }

// abortForFrame aborts the connection, and quotes to the peer the headers of culprit, the frame
// that is to blame. With a nil culprit it quotes nothing.
func (s *stream) abortForFrame(cause error, culprit []byte) {
	if s.canWrite() {
		// What the peer asked for before it erred is still owed.
		s.transmit()
	}
	fault, ok := errors.AsType[iwarp.Fault](cause)
	if !ok {
		fault = iwarp.FaultLocal
	}
	s.sendTerminate(fault, culprit)
	s.completeWritten()
	s.qp.Raise(asyncEventFor(fault))
	s.qp.Fail(fmt.Errorf("this side ended the connection: %w", cause))
}

func asyncEventFor(fault iwarp.Fault) provider.AsyncType {
	switch {
	case fault.Protection():
		return provider.AsyncQPAccessError
	case fault == iwarp.FaultStream:
		return provider.AsyncQPRequestError
	}
	return provider.AsyncQPFatal
}

// sendTerminate sends a Terminate message, if the socket has room for it. The message quotes the
// headers of the frame culprit, unless that is nil.
func (s *stream) sendTerminate(fault iwarp.Fault, culprit []byte) {
	if s.unsent.Len() > 0 {
		return
	}
	header := iwarp.Header{Opcode: iwarp.OpTerminate, Last: true, MSN: 1}
	payload := iwarp.AppendTerminate(nil, fault, culprit)
	// The connection ends whether or not the peer hears why.
	_, _ = s.socket.write(iwarp.AppendFrame(nil, header, payload, s.terms.CRC), mayCoalesce)
}

// handleTerminate ends the connection because the peer has sent a Terminate message.
func (s *stream) handleTerminate(fault iwarp.Fault) {
	s.completeWritten()
	if s.qp.Sends.Len() > 0 {
		oldest := s.qp.Sends.At(0)
		oldest.Status = statusForFault(oldest.Opcode, fault)
	}
	s.qp.Fail(fmt.Errorf("the peer ended the connection: %w", fault))
}

// statusForFault returns the status of the oldest request when the peer reports fault. The request
// is blamed only if one of its kind could have caused that fault. Otherwise it is just flushed.
func statusForFault(op provider.Opcode, fault iwarp.Fault) provider.Status {
	isReadOrAtomic := op.AwaitsAnswer()
	isSend := !isReadOrAtomic && !isWrite(op)
	tagged := fault == iwarp.FaultTaggedSTag || fault == iwarp.FaultTaggedBounds || fault == iwarp.FaultTaggedWrap
	switch {
	case isWrite(op) && tagged, isReadOrAtomic && fault.Protection() && !tagged:
		return provider.StatusRemoteAccess
	case isReadOrAtomic && fault == iwarp.FaultStream, isSend && fault == iwarp.FaultTooLong:
		return provider.StatusRemoteInvalidRequest
	case !isReadOrAtomic && fault == iwarp.FaultNoBuffer:
		return provider.StatusRNRRetryExceeded
	}
	return provider.StatusFlushed
}

// abandonSends keeps the send queue moving when the peer has left and its messages still wait for
// receives. Otherwise a user that answers each message would fill its send queue, and never get the
// rest of the messages. SENDs and WRITEs succeed, as if TCP had taken them just before the peer
// left. A READ or an atomic is flushed, and so is all that follows it.
func (s *stream) abandonSends() {
	q := s.qp
	for q.Sends.Len() > 0 {
		if q.Sends.At(0).AwaitsResponse() {
			s.flushing = true
		}
		if s.flushing {
			q.CompleteSend(provider.StatusFlushed)
		} else {
			q.CompleteSend(provider.StatusSuccess)
		}
	}
	q.Inline.Clear()
	s.abandoned = true
	s.framed, s.written = 0, 0
	s.responseOffset = 0
}
