package qpactor

import (
	"context"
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
type Memory struct {
	device *queues.Device
	loop   *loop.Loop
}

// MemoryOn returns the Memory that l's connections on dev have or will have.
func MemoryOn(l *loop.Loop, dev *verbs.Device) (Memory, error) {
	d, err := reactorOf(l).Queues.Device(dev)
	if err != nil {
		return Memory{}, fmt.Errorf("open memory on %v: %w", dev, err)
	}
	d.Release()
	return Memory{d, l}, nil
}

// Device returns the device.
func (m Memory) Device() *verbs.Device {
	if m.device == nil {
		return nil
	}
	return m.device.Verbs
}

var errNoDevice = errors.New("there is no device: it could not be opened, or this is a zero value")

// NewBuffer returns size zeroed bytes of pooled memory. From 4 KiB on they are
// aligned to 4 KiB, as O_DIRECT needs. The caller must release or send the buffer.
func (m Memory) NewBuffer(size int) (Buffer, error) { return m.newBuffer(dontWait, size, false) }

// NewBufferContext is [Memory.NewBuffer] that waits at a limit, in turn with its other callers, until
// ctx ends. A size that could never be had fails at once, and so does an inline callback that would have to wait.
func (m Memory) NewBufferContext(ctx context.Context, size int) (Buffer, error) {
	return m.newBuffer(ctx, size, false)
}

// NewReadBuffer is [Memory.NewBuffer] for a READ's destination. Any buffer can be one, but these come
// from a pool of their own, so keeping many does not take the buffers that sends have ready.
func (m Memory) NewReadBuffer(size int) (Buffer, error) { return m.newBuffer(dontWait, size, true) }

// NewReadBufferContext is [Memory.NewReadBuffer] that waits as [Memory.NewBufferContext] does.
func (m Memory) NewReadBufferContext(ctx context.Context, size int) (Buffer, error) {
	return m.newBuffer(ctx, size, true)
}

func (m Memory) newBuffer(ctx context.Context, size int, forRead bool) (Buffer, error) {
	raw, err := m.fromPool(ctx, size, forRead)
	if err != nil {
		return Buffer{}, fmt.Errorf("get a buffer of %d bytes: %w", size, err)
	}
	raw.Clean(size)
	return lend(raw, size), nil
}

func (m Memory) fromPool(ctx context.Context, size int, forRead bool) (raw *bufpool.Buffer, err error) {
	if m.device == nil {
		return nil, errNoDevice
	}
	if size < 0 || size > bufpool.MaxSize {
		return nil, fmt.Errorf("the size must be from 0 to %d", bufpool.MaxSize)
	}
	pool := m.device.Sends
	if forRead {
		pool = m.device.Reads
	}
	if ctx != nil && reactorOf(m.loop).MayWait() == nil {
		raw, err = pool.GetContext(ctx, size, bufpool.Newcomer)
	} else {
		raw, err = pool.Get(size, bufpool.Newcomer)
	}
	if err != nil {
		return nil, errors.Join(m.device.Err(), err)
	}
	return raw, nil
}
