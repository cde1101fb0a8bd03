// Package reassembly puts messages together from their frames, under a budget for
// a whole loop. Only the reactor uses it, but for Used, Waits and the buffers that it gives out.
package reassembly

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

const (
	// Up to this size memory comes from Go's heap, and a message gets all of its memory at once.
	smallMessage = 64 << 10
	// A message of which more has arrived is not copied to give it another size.
	longestCopy = 4 << 20
)

// Ledger gives messages the memory that its budget has set aside for them.
type Ledger struct {
	Budget

	spares     spares
	notifying  bool
	shownUsed  atomic.Int64
	shownWaits atomic.Uint64
}

// Used returns the bytes that were set aside at the last Settle.
func (l *Ledger) Used() int64 { return l.shownUsed.Load() }

// Waits counts the times that a message had to wait for its turn, up to the last Settle.
func (l *Ledger) Waits() uint64 { return l.shownWaits.Load() }

// Message is one connection's account, and the bytes of its unfinished message. The zero value has none.
type Message struct {
	Account
	// bytes is what has arrived. It lies in buf, unless the message was moved.
	bytes   []byte
	buf     *bufpool.Buffer
	mapping *mapping
}

// Moved reports whether the message is being assembled in its receiver's memory, and so needs no turn.
func (m *Message) Moved() bool { return m.buf == nil && m.bytes != nil }

// Begin starts a message of total bytes. The claim alone costs little.
func (l *Ledger) Begin(m *Message, total int) {
	if total <= smallMessage {
		l.open(&m.Account, total, total)
	} else {
		l.open(&m.Account, total, 0)
	}
}

// Add copies in data, which must not exceed what is missing.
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

// resize gives m as much memory as the budget has set aside for it.
func (l *Ledger) resize(m *Message) error {
	old := *m
	size, arrived := int(m.held), len(m.bytes)
	switch {
	case size <= smallMessage:
		m.buf, m.mapping = bufpool.Plain(size), nil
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
		m.buf, m.mapping = mapping.buf, mapping
	}
	m.bytes = m.buf.Payload(size)[:arrived]
	copy(m.bytes, old.bytes)
	old.free()
	return nil
}

// Park takes m's turn away, and all of its memory but for what has arrived and what may still be on its way.
func (l *Ledger) Park(m *Message, onTheirWay int) error {
	l.park(&m.Account, onTheirWay)
	if int(m.held) >= cap(m.bytes) {
		return nil
	}
	return l.resize(m)
}

// Move has the rest of m assembled in the caller's memory, and copies there what has arrived.
func (l *Ledger) Move(m *Message, into []byte) {
	into = append(into[:0], m.bytes...)
	l.finish(&m.Account, false)
	m.free()
	m.bytes = into
}

// End returns the finished message. The buffer is the caller's, and nil if the message was moved.
func (l *Ledger) End(m *Message) (buf *bufpool.Buffer, size int) {
	l.finish(&m.Account, true)
	size = len(m.bytes)
	return m.takeBuffer(), size
}

// Discard closes m's account, with all that it holds. Notify must follow.
func (l *Ledger) Discard(m *Message) {
	l.finish(&m.Account, false)
	l.Handled(&m.Account, 0)
	l.RenewAdvance(&m.Account, 0)
	m.free()
}

func (m *Message) takeBuffer() *bufpool.Buffer {
	buf := m.buf
	if m.mapping != nil {
		m.mapping.cutTo(len(m.bytes))
	}
	m.bytes, m.buf, m.mapping = nil, nil, nil
	return buf
}

func (m *Message) free() {
	if buf := m.takeBuffer(); buf != nil {
		buf.Put()
	}
}

// Settle follows any change. It reports whether somebody's turn has come, and then Notify must follow.
func (l *Ledger) Settle() (notify bool) {
	l.shownUsed.Store(l.used)
	l.shownWaits.Store(l.waits)
	if l.notifying {
		return false
	}
	_, l.notifying = l.next()
	return l.notifying
}

// Notify starts the turns that have come, and tells their waiters. No connection may be locked.
func (l *Ledger) Notify() {
	l.notifying = false
	l.serve()
	l.Settle()
}
