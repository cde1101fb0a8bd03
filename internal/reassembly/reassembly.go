// Package reassembly puts messages together from their frames, under a cap for
// a whole loop. Only the reactor uses it, but for Used, Waits and the buffers that it gives out.
package reassembly

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

// A message up to this size gets all its memory at once. A larger one gets only
// address space, so that a peer's claim alone costs little.
const smallMessage = 64 << 10

// Waiter is told when it is worth asking Admit again.
type Waiter interface{ RoomToAssemble() }

// Ledger counts the memory of unfinished messages. Above its limit only one
// message at a time may grow, so some message always finishes.
type Ledger struct {
	Limit int64

	used     atomic.Int64
	waits    atomic.Uint64
	favoured *Message
	waiters  []*Message
	spares   spares
}

// Used returns the bytes that unfinished messages hold.
func (l *Ledger) Used() int64 { return l.used.Load() }

// Waits counts the times that a message began to wait for room.
func (l *Ledger) Waits() uint64 { return l.waits.Load() }

// Exhausted reports whether the limit is reached and holds up a message.
func (l *Ledger) Exhausted() bool { return len(l.waiters) > 0 }

// Message is one connection's unfinished message. The zero value is none.
type Message struct {
	// into has room for the whole message. It lies in buf, unless the message was moved.
	into             []byte
	buf              *bufpool.Buffer
	mapping          *mapping
	arrived, charged int
	waiting          Waiter
	// refused lasts until the message is admitted, however often it is told to ask again.
	refused bool
}

// Begin starts a message of total bytes.
func (l *Ledger) Begin(m *Message, total int) (err error) {
	if total <= smallMessage {
		m.buf = bufpool.Plain(total)
		l.charge(m, total)
	} else {
		// A spare's pages are already resident, so peers that never finish must not get them all.
		if m.mapping, err = l.spares.get(total, l.Limit/2-l.Used(), l.Limit/2); err != nil {
			return err
		}
		m.buf = m.mapping.buf
		l.charge(m, m.mapping.resident)
	}
	m.into = m.buf.Payload(total)
	return nil
}

func (l *Ledger) charge(m *Message, bytes int) {
	if bytes != m.charged {
		l.used.Add(int64(bytes - m.charged))
		m.charged = bytes
	}
}

// Add copies in data, which must not exceed what is missing.
func (l *Ledger) Add(m *Message, data []byte) {
	m.arrived += copy(m.into[m.arrived:], data)
	if m.mapping != nil && m.arrived > m.charged {
		l.charge(m, m.arrived)
	}
}

// Move has the rest of m assembled in the caller's memory, and copies there what has arrived. Notify must follow.
func (l *Ledger) Move(m *Message, into []byte) {
	arrived := copy(into, m.into[:m.arrived])
	l.Discard(m)
	m.into, m.arrived = into, arrived
}

// Admit reports whether m may be sent more frames. If not, w is told later.
func (l *Ledger) Admit(m *Message, w Waiter) bool {
	fits := m.buf == nil || l.Used() < l.Limit
	if !fits && l.favoured == nil {
		l.favoured = m
	}
	if fits || l.favoured == m {
		m.refused = false
		return true
	}
	if !m.refused {
		m.refused = true
		l.waits.Add(1)
	}
	if m.waiting == nil {
		m.waiting = w
		l.waiters = append(l.waiters, m)
	}
	return false
}

// End takes m off the ledger, and returns what has arrived. The buffer is the
// caller's, and nil if the message was moved. Notify must follow.
func (l *Ledger) End(m *Message) (buf *bufpool.Buffer, size int) {
	l.charge(m, 0)
	if l.favoured == m {
		l.favoured = nil
	}
	if m.mapping != nil {
		m.mapping.cutTo(m.arrived)
	}
	buf, size = m.buf, m.arrived
	*m = Message{waiting: m.waiting}
	return buf, size
}

// Discard is End for a message that is not wanted, or for none.
func (l *Ledger) Discard(m *Message) {
	if buf, _ := l.End(m); buf != nil {
		buf.Put()
	}
}

// Notify tells the waiters if they may now get on. No connection may be locked.
func (l *Ledger) Notify() {
	if l.favoured != nil && l.Used() >= l.Limit {
		return
	}
	waiters := l.waiters
	l.waiters = nil
	for _, m := range waiters {
		w := m.waiting
		m.waiting = nil
		w.RoomToAssemble()
	}
}
