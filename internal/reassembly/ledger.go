package reassembly

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

const (
	// smallMessage is the most memory that comes from Go's heap rather than from a mapping. A
	// message of up to this size gets all of its memory at once.
	smallMessage = 64 << 10
	// longestCopy is the most bytes that are copied to resize a message's memory. If more has
	// arrived, the kernel resizes the mapping instead.
	longestCopy = 4 << 20
)

// Ledger assembles messages in the memory that its [Budget] sets aside for them.
//
// A message's life is Begin, an Add for each frame, and End. After any change to an account the
// caller must call Settle, since the change may have made room for a message that waits.
type Ledger struct {
	Budget

	spares spares
	// notifyDue means that Settle has asked for a call of Notify, which has yet to come.
	notifyDue bool
	// Settle copies the budget's counters here, where other goroutines can read them.
	publishedUsed  atomic.Int64
	publishedWaits atomic.Uint64
}

// Used returns how many bytes were set aside at the last Settle. Any goroutine may call it.
func (l *Ledger) Used() int64 { return l.publishedUsed.Load() }

// Waits returns how often a message had to wait for its turn, up to the last Settle. Any goroutine
// may call it.
func (l *Ledger) Waits() uint64 { return l.publishedWaits.Load() }

// Message is one connection's account, with the memory of its unfinished message. The zero value is
// ready for Begin, and so is one whose message has ended.
type Message struct {
	Account
	// bytes is what has arrived. It lies in buf, unless the message was moved.
	bytes []byte
	buf   *bufpool.Buffer
	// mapping is the memory behind buf, or nil if that is on Go's heap.
	mapping *mapping
}

// Moved reports whether the message is being assembled in memory that was given to [Ledger.Move].
// Such a message needs no turn.
func (m *Message) Moved() bool { return m.buf == nil && m.bytes != nil }

// Begin starts a message of total bytes. A large one gets no memory yet, so a peer cannot use
// memory up just by announcing messages.
func (l *Ledger) Begin(m *Message, total int) {
	if total <= smallMessage {
		l.open(&m.Account, total, total)
	} else {
		l.open(&m.Account, total, 0)
	}
}

// Add copies data to the end of the message. The data must not be longer than what is missing. Add
// fails only if the kernel refuses to map memory.
func (l *Ledger) Add(m *Message, data []byte) error {
	if !m.Moved() {
		l.arrive(&m.Account, len(data))
	}
	if len(m.bytes)+len(data) > cap(m.bytes) {
		if err := l.resize(m); err != nil {
			return err
		}
	}
	m.bytes = append(m.bytes, data...)
	return nil
}

// resize gives m as much memory as the budget has set aside for it, and keeps what has arrived.
func (l *Ledger) resize(m *Message) error {
	old := *m
	size := int(m.held)
	arrived := len(m.bytes)
	switch {
	case size <= smallMessage:
		m.buf = bufpool.Plain(size)
		m.mapping = nil
	case arrived > longestCopy:
		if err := m.mapping.resize(size); err != nil {
			return err
		}
		m.bytes = m.buf.Payload(size)[:arrived]
		return nil
	default:
		mapping, err := l.spares.get(size, l.Limit, l.Limit-l.used)
		if err != nil {
			return err
		}
		m.buf = mapping.buf
		m.mapping = mapping
	}
	m.bytes = m.buf.Payload(size)[:arrived]
	copy(m.bytes, old.bytes)
	old.free()
	return nil
}

// Park takes the message's turn away. It frees all of the message's memory, except for what has
// arrived and for inFlight more bytes, which the sender may have sent already.
func (l *Ledger) Park(m *Message, inFlight int) error {
	l.park(&m.Account, inFlight)
	if int(m.held) >= cap(m.bytes) {
		return nil
	}
	return l.resize(m)
}

// Move copies what has arrived to into, and assembles the rest of the message there. That memory
// stays the caller's, must have room for the whole message, and does not count against the limit.
func (l *Ledger) Move(m *Message, into []byte) {
	into = append(into[:0], m.bytes...)
	// The message stops counting against the limit now, and not when the handler is done with it.
	const forHandler = false
	l.finish(&m.Account, forHandler)
	m.free()
	m.bytes = into
}

// End returns the finished message and its length. The caller owns the buffer, and any goroutine
// may put it back. The buffer is nil if the message was moved.
func (l *Ledger) End(m *Message) (buf *bufpool.Buffer, size int) {
	const forHandler = true
	l.finish(&m.Account, forHandler)
	size = len(m.bytes)
	return m.takeBuffer(), size
}

// Discard gives up all that a connection holds, when the connection ends. The caller must then call
// Notify.
func (l *Ledger) Discard(m *Message) {
	const forHandler = false
	l.finish(&m.Account, forHandler)
	l.Handled(&m.Account, 0)
	l.RenewAdvance(&m.Account, 0)
	m.free()
}

// takeBuffer returns the message's buffer, if it has one, and leaves the message without memory.
func (m *Message) takeBuffer() *bufpool.Buffer {
	buf := m.buf
	if m.mapping != nil {
		m.mapping.cutTo(len(m.bytes))
	}
	m.bytes = nil
	m.buf = nil
	m.mapping = nil
	return buf
}

func (m *Message) free() {
	if buf := m.takeBuffer(); buf != nil {
		buf.Put()
	}
}

// Settle publishes the counters for Used and Waits. It reports true if some message's wait is over,
// and the caller must then arrange for a call of Notify. Further calls of Settle report false until
// Notify has run.
func (l *Ledger) Settle() (notify bool) {
	l.publishedUsed.Store(l.used)
	l.publishedWaits.Store(l.waits)
	if l.notifyDue {
		return false
	}
	_, l.notifyDue = l.nextDue()
	return l.notifyDue
}

// Notify starts every turn for which there is room, and tells the waiters. The caller must not hold
// any connection's lock, because a waiter takes its own.
func (l *Ledger) Notify() {
	l.notifyDue = false
	l.serve()
	l.Settle()
}
