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
	// The peer is held back once pauseAt bytes are unread, until half of them have been read.
	pauseAt = 256 << 10
	// A loop that shuts down pauses nothing, so unreadCap is what bounds a connection then.
	unreadCap = 16 << 20
)

// receiver is the part of a stream that its connection's callbacks touch. It does not
// refer to the Conn, so that one which the user has dropped can be collected.
type receiver struct {
	releaseLoop func()
	// news wakes a Read, and done is closed when the connection has ended.
	news, done chan struct{}

	mu                  sync.Mutex
	unread              unread
	paused, eof, closed bool
	// awaited is set while a Read wants news.
	awaited bool
	// read counts the bytes that Read has returned.
	read uint64
	// failure is set if the connection ended badly.
	failure error
}

func newReceiver(releaseLoop func()) *receiver {
	return &receiver{releaseLoop: releaseLoop, news: make(chan struct{}, 1), done: make(chan struct{})}
}

func (r *receiver) received(q *qpactor.Conn, m qpactor.Message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return
	}
	if r.unread.size >= unreadCap {
		q.Abort(fmt.Errorf("%w, and %d bytes that arrived meanwhile have not been read", loop.ErrClosed, r.unread.size))
		return
	}
	r.unread.add(m)
	if r.unread.size >= pauseAt && !r.paused {
		r.paused = true
		q.Pause()
	}
	r.wakeReader()
}

func (r *receiver) sawEOF(*qpactor.Conn) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.eof = true
	r.wakeReader()
}

func (r *receiver) ended(q *qpactor.Conn, err error) {
	if err == nil && shuttingDown(q) {
		err = loop.ErrClosed
	}
	r.mu.Lock()
	if err == nil {
		r.eof = true
	} else {
		r.failure = brokenError{causeOf(err)}
	}
	r.wakeReader()
	r.mu.Unlock()
	r.releaseLoop()
	close(r.done)
}

// shuttingDown means that it may have been our loop that ended the peer's stream, perhaps halfway.
func shuttingDown(q *qpactor.Conn) bool {
	select {
	case <-q.Loop().Closing():
		return true
	default:
		return false
	}
}

func (r *receiver) wakeReader() {
	if !r.awaited {
		return
	}
	r.awaited = false
	select {
	case r.news <- struct{}{}:
	default:
	}
}

// take is Read without the wait. If it finds nothing and the caller will wait, news follows when there is something.
func (r *receiver) take(q *qpactor.Conn, p []byte, willWait bool) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.closed:
		return 0, net.ErrClosed
	case r.unread.size > 0 || len(p) == 0:
		n := r.unread.read(p)
		r.read += uint64(n)
		if r.paused && r.unread.size <= pauseAt/2 {
			r.paused = false
			q.Resume()
		}
		return n, nil
	case r.eof:
		return 0, io.EOF
	}
	r.awaited = willWait
	return 0, r.failure
}

func (r *receiver) whyBroken() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.failure
}

// shut drops what is unread and what is to come. It reports whether it was the first to.
func (r *receiver) shut() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	first := !r.closed
	r.closed = true
	r.unread.discard()
	return first
}

// close shuts r and begins to close q, with a reset if any bytes that have arrived were not read. It may be repeated.
func (r *receiver) close(q *qpactor.Conn) {
	r.shut()
	// Nothing changes read any more. Neither way of closing can fail.
	if q.Stats().BytesReceived > r.read {
		_ = q.CloseWithReset()
	} else {
		_ = q.Close()
	}
}
