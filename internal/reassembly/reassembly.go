// Package reassembly puts messages together from their frames, under a cap for
// a whole loop. Only the reactor uses it, but for Join, Discard and Used.
package reassembly

import (
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
)

// Chunks grow with what has arrived, so a peer's claim alone costs little.
const (
	firstChunk   = 64 << 10
	largestChunk = 1 << 20
)

// Waiter is told when it is worth asking Admit again.
type Waiter interface{ RoomToAssemble() }

// Ledger counts the memory of unfinished messages. Above its limit only one
// message at a time may grow, so some message always finishes.
type Ledger struct {
	Limit int64

	used     atomic.Int64
	favoured *Message
	waiters  []*Message
}

// Used returns the bytes that unfinished messages hold.
func (l *Ledger) Used() int64 { return l.used.Load() }

// Exhausted reports whether the limit is reached and holds up a message.
func (l *Ledger) Exhausted() bool { return len(l.waiters) > 0 }

// Message is one connection's unfinished message. The zero value is none.
type Message struct {
	total, arrived int
	// room is what is left of the last chunk.
	room    []byte
	held    int
	parts   Parts
	waiting Waiter
}

// Parts is a finished message.
type Parts struct {
	first *bufpool.Buffer
	rest  []*bufpool.Buffer
}

// Begin starts a message of total bytes.
func (m *Message) Begin(total int) { m.total = total }

// Arrived returns how many bytes have been added.
func (m *Message) Arrived() int { return m.arrived }

// Missing returns how many bytes are still to come.
func (m *Message) Missing() int { return m.total - m.arrived }

// Add copies in data, which must not exceed Missing.
func (l *Ledger) Add(m *Message, data []byte) {
	for len(data) > 0 {
		if len(m.room) == 0 {
			size := min(m.Missing(), max(firstChunk, min(m.arrived, largestChunk)))
			chunk := bufpool.Plain(size)
			if m.parts.first == nil {
				m.parts.first = chunk
			} else {
				m.parts.rest = append(m.parts.rest, chunk)
			}
			m.room = chunk.Mem[bufpool.Headroom:]
			m.held += len(m.room)
			l.used.Add(int64(len(m.room)))
		}
		n := copy(m.room, data)
		m.room, data = m.room[n:], data[n:]
		m.arrived += n
	}
}

// Admit reports whether m may be sent more frames. If not, w is told later.
func (l *Ledger) Admit(m *Message, w Waiter) bool {
	if l.favoured == m || l.Used() < l.Limit {
		return true
	}
	if l.favoured == nil {
		l.favoured = m
		return true
	}
	if m.waiting == nil {
		m.waiting = w
		l.waiters = append(l.waiters, m)
	}
	return false
}

// End takes m, finished or not, off the ledger. The caller owns the parts, and
// must then call Notify.
func (l *Ledger) End(m *Message) Parts {
	l.used.Add(-int64(m.held))
	if l.favoured == m {
		l.favoured = nil
	}
	parts := m.parts
	*m = Message{waiting: m.waiting}
	return parts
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

// Single returns the one buffer of a message that needs no joining, or nil.
func (p Parts) Single() *bufpool.Buffer {
	if len(p.rest) > 0 {
		return nil
	}
	return p.first
}

// Join turns the parts into one buffer. It copies size bytes, so keep it off the reactor.
func (p Parts) Join(size int) *bufpool.Buffer {
	whole := bufpool.Plain(size)
	into := whole.Payload(size)
	into = into[copy(into, p.first.Mem[bufpool.Headroom:]):]
	for _, chunk := range p.rest {
		into = into[copy(into, chunk.Mem[bufpool.Headroom:]):]
	}
	p.Discard()
	return whole
}

// Discard frees the parts.
func (p Parts) Discard() {
	if p.first != nil {
		p.first.Put()
	}
	for _, chunk := range p.rest {
		chunk.Put()
	}
}
