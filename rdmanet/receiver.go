package rdmanet

import (
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	// Once pauseAt bytes are unread, the connection is paused until only resumeAt are left. That
	// holds the peer back.
	pauseAt  = 256 << 10
	resumeAt = pauseAt / 2
	// A loop that is shutting down ignores pauses. maxUnread bounds a connection's memory then.
	maxUnread = 16 << 20
)

// receiver has a stream's callbacks, and keeps what they bring until Read takes it. It does not
// refer to the Conn, so that the garbage collector can close a Conn that the user has dropped.
type receiver struct {
	// releaseLoop is called when the connection has ended. See useLoop.
	releaseLoop func()
	// readable wakes a Read that waits.
	readable chan struct{}
	// connEnded is closed by OnClose.
	connEnded chan struct{}

	mu     sync.Mutex
	unread readBuffer
	paused bool
	// destination is the buffer of the Read that is under way, of which filled bytes are in use.
	// Bytes that arrive meanwhile go straight there, while they are still in the cache. It has room
	// only while unread is empty.
	destination []byte
	filled      int
	// eof is set once the peer has ended its stream.
	eof bool
	// stopped is set once this side has closed the stream. What arrives after that is dropped.
	stopped bool
	// readerWaits is set while a Read needs a signal on readable.
	readerWaits bool
	// bytesRead counts the bytes that have gone to a Read.
	bytesRead uint64
	// failure is set if the connection has ended with an error.
	failure error
}

func newReceiver(releaseLoop func()) *receiver {
	return &receiver{releaseLoop: releaseLoop, readable: make(chan struct{}, 1), connEnded: make(chan struct{})}
}

func (r *receiver) onMessage(actor *qpactor.Conn, m qpactor.Message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stopped {
		return
	}
	if r.unread.size >= maxUnread {
		actor.Abort(fmt.Errorf("%w, and %d bytes that arrived meanwhile have not been read",
			loop.ErrClosed, r.unread.size))
		return
	}
	copied := copy(r.destination[r.filled:], m.Data)
	r.filled += copied
	r.bytesRead += uint64(copied)
	r.unread.add(m, copied)
	if r.unread.size >= pauseAt && !r.paused {
		r.paused = true
		actor.Pause()
	}
	r.wakeReaderLocked()
}

func (r *receiver) onEOF(*qpactor.Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.eof = true
	r.wakeReaderLocked()
}

func (r *receiver) onClose(actor *qpactor.Conn, err error) {
	if err == nil && isShuttingDown(actor.Loop()) {
		// The shutdown may have ended the peer's stream halfway, so Read must not report EOF.
		err = loop.ErrClosed
	}
	r.mu.Lock()
	if err == nil {
		r.eof = true
	} else {
		r.failure = brokenError{cause: causeOf(err)}
	}
	r.wakeReaderLocked()
	r.mu.Unlock()
	r.releaseLoop()
	close(r.connEnded)
}

func isShuttingDown(l *loop.Loop) bool {
	select {
	case <-l.Closing():
		return true
	default:
		return false
	}
}

func (r *receiver) wakeReaderLocked() {
	if !r.readerWaits {
		return
	}
	r.readerWaits = false
	select {
	case r.readable <- struct{}{}:
	default:
	}
}

// beginRead moves unread bytes into p, and has later ones put there until endRead, which must
// follow. It reports whether the Read has a result already.
func (r *receiver) beginRead(actor *qpactor.Conn, p []byte) (hasResult bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.destination = p
	r.filled = r.unread.read(p)
	r.bytesRead += uint64(r.filled)
	if r.paused && r.unread.size <= resumeAt {
		r.paused = false
		actor.Resume()
	}
	return len(p) == 0 || r.hasResultLocked()
}

func (r *receiver) hasResultLocked() bool { return r.filled > 0 || r.endLocked() != nil }

// prepareToWait reports whether the Read still has no result. If so, readable is signalled when it
// gets one.
func (r *receiver) prepareToWait() (mustWait bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.readerWaits = !r.hasResultLocked()
	return r.readerWaits
}

// endRead gives the Read's buffer back. It returns how many bytes are in it, and why no more will
// arrive, if that is so.
func (r *receiver) endRead() (n int, end error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	n = r.filled
	r.destination = nil
	r.filled = 0
	r.readerWaits = false
	return n, r.endLocked()
}

// endLocked returns why no more bytes will arrive, or nil if some may.
func (r *receiver) endLocked() error {
	switch {
	case r.stopped:
		return net.ErrClosed
	case r.eof:
		return io.EOF
	}
	return r.failure
}

// connFailure returns the error that the connection has ended with, if any.
func (r *receiver) connFailure() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failure
}

// stop drops the unread bytes, and all that arrive later. It reports whether it was the first call.
func (r *receiver) stop() (first bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	first = !r.stopped
	r.stopped = true
	r.unread.discard()
	return first
}

// closeActor stops the receiver and begins to close the connection. The close is a reset if any
// bytes that have arrived were not read. It may be called more than once.
func (r *receiver) closeActor(actor *qpactor.Conn) {
	r.stop()
	r.mu.Lock()
	bytesRead := r.bytesRead
	r.mu.Unlock()
	// Neither way of closing can fail.
	if actor.Stats().BytesReceived > bytesRead {
		_ = actor.CloseWithReset()
	} else {
		_ = actor.Close()
	}
}
