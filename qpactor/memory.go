package qpactor

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/bufpool"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Memory is one loop's registered memory on one device. What comes from it
// works with every connection that has the same Memory. It is comparable, so a
// server with several loops or devices can key its regions by it. The zero value
// is unusable: get one from a connection, an endpoint or [MemoryOn].
//
// Its methods can take a moment, when they have to register more memory. At a
// limit they fail with [syscall.ENOMEM] and the remedy.
type Memory struct{ device *queues.Device }

// MemoryOn returns the Memory that l's connections on dev have or will have.
func MemoryOn(l *loop.Loop, dev *verbs.Device) (Memory, error) {
	d, err := reactorOf(l).Queues.Device(dev)
	if err != nil {
		return Memory{}, fmt.Errorf("open memory on %v: %w", dev, err)
	}
	d.Release()
	return Memory{d}, nil
}

// Device returns the device.
func (m Memory) Device() *verbs.Device {
	if m.device == nil {
		return nil
	}
	return m.device.Verbs
}

var errNoDevice = errors.New("there is no device: it could not be opened, or this is a zero value")

// NewBuffer returns size bytes to send or WRITE from. They hold whatever
// the buffer last held. The caller must release or send the buffer.
func (m Memory) NewBuffer(size int) (Buffer, error) { return m.newBuffer(size, false) }

// NewReadBuffer returns size bytes to READ into, which can also be sent on. On
// iWARP such buffers, and only they, must be open to remote writes. The caller
// must release or send the buffer.
func (m Memory) NewReadBuffer(size int) (Buffer, error) { return m.newBuffer(size, true) }

func (m Memory) newBuffer(size int, forRead bool) (Buffer, error) {
	if m.device == nil {
		return Buffer{}, fmt.Errorf("get a buffer of %d bytes: %w", size, errNoDevice)
	}
	pool := m.device.Sends
	if forRead {
		pool = m.device.Reads
	}
	if size < 0 || size > bufpool.MaxSize {
		return Buffer{}, fmt.Errorf("get a buffer of %d bytes: the size must be from 0 to %d", size, bufpool.MaxSize)
	}
	raw, err := pool.Get(size, bufpool.Newcomer)
	if err != nil {
		return Buffer{}, fmt.Errorf("get a buffer of %d bytes: %w", size, errors.Join(m.device.Err(), err))
	}
	return lend(raw, size), nil
}

// Buffer is pooled memory that its holder owns until Release, or until
// [Conn.SendBuffer] takes it. Copies and slices of a Buffer are the same buffer.
// It stays mapped even if its connection or loop ends first.
type Buffer struct {
	raw            *bufpool.Buffer
	ticket         bufpool.Ticket
	offset, length uint32
}

func lend(raw *bufpool.Buffer, size int) Buffer {
	return Buffer{raw, raw.Lend(), bufpool.Headroom, uint32(size)}
}

// Bytes returns the memory, or nil once the buffer is no longer the caller's.
// Do not keep the slice beyond that: race builds overwrite it with 0xDB.
func (b Buffer) Bytes() []byte {
	if b.raw == nil || !b.raw.Owned(b.ticket) {
		return nil
	}
	return b.raw.Mem[b.offset : b.offset+b.length : b.offset+b.length]
}

// Len returns the number of bytes.
func (b Buffer) Len() int { return int(b.length) }

// Slice selects the bytes from start up to end. Like slicing, it panics if they are out of range.
func (b Buffer) Slice(start, end int) Buffer {
	if start < 0 || end < start || end > b.Len() {
		panic(fmt.Sprintf("qpactor: Buffer.Slice(%d, %d) is out of range for %d bytes", start, end, b.Len()))
	}
	return Buffer{b.raw, b.ticket, b.offset + uint32(start), uint32(end - start)}
}

// Release gives the buffer up. If an operation still uses it, it is reused only
// after that. It reports false, and does no harm, if the buffer was no longer the caller's.
func (b Buffer) Release() bool { return b.raw != nil && b.raw.Release(b.ticket) }
