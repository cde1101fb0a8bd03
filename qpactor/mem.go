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

// Memory is one loop's registered memory on one device. Its buffers and regions need no copy on any
// connection that has the same Memory. It is comparable, so a server with several loops or devices
// can use it as the key of its regions. The zero value has no device: get a usable Memory from a
// connection, an endpoint or [MemoryOn].
//
// Any goroutine may call its methods. They can take a moment when they have to register more
// memory. At a limit they fail with [syscall.ENOMEM], and the error says how to raise that limit.
type Memory struct {
	device *queues.Device
	loop   *loop.Loop
}

// MemoryOn returns the Memory that l's connections on dev have, or will have. It opens the device
// if the loop has not used it yet.
func MemoryOn(l *loop.Loop, dev *verbs.Device) (Memory, error) {
	d, err := reactorOf(l).Queues.Device(dev)
	if err != nil {
		return Memory{}, fmt.Errorf("open memory on %v: %w", dev, err)
	}
	d.Release()
	return Memory{device: d, loop: l}, nil
}

// Device returns the device that the memory is registered with, or nil if there is none.
func (m Memory) Device() *verbs.Device {
	if m.device == nil {
		return nil
	}
	return m.device.Verbs
}

var errNoDevice = errors.New("there is no device: it could not be opened, or this is a zero value")

// bufferPool names one of a device's pools.
type bufferPool uint8

const (
	sendPool bufferPool = iota
	readPool
)

// NewBuffer returns size zeroed bytes of pooled memory, which the caller must release or send. A
// buffer of 4 KiB or more is aligned to 4 KiB, as O_DIRECT needs.
func (m Memory) NewBuffer(size int) (Buffer, error) { return m.newBuffer(dontWait, size, sendPool) }

// NewBufferContext returns size zeroed bytes of pooled memory, which the caller must release or
// send. At a memory limit it waits until ctx ends, and waiting callers are served in order. It
// fails at once if size could never fit, or if a callback of an inline loop would have to wait.
func (m Memory) NewBufferContext(ctx context.Context, size int) (Buffer, error) {
	return m.newBuffer(ctx, size, sendPool)
}

// NewReadBuffer returns size zeroed bytes of pooled memory to READ into, which the caller must
// release or send. A READ can land in any buffer. These come from a pool of their own, so keeping
// many of them does not use up the buffers that are ready for sends.
func (m Memory) NewReadBuffer(size int) (Buffer, error) { return m.newBuffer(dontWait, size, readPool) }

// NewReadBufferContext returns a buffer from the pool of [Memory.NewReadBuffer]. At a memory limit
// it waits until ctx ends, by the rules of [Memory.NewBufferContext].
func (m Memory) NewReadBufferContext(ctx context.Context, size int) (Buffer, error) {
	return m.newBuffer(ctx, size, readPool)
}

func (m Memory) newBuffer(ctx context.Context, size int, from bufferPool) (Buffer, error) {
	raw, err := m.fromPool(ctx, size, from)
	if err != nil {
		return Buffer{}, fmt.Errorf("get a buffer of %d bytes: %w", size, err)
	}
	raw.Clean(size)
	return lend(raw, size), nil
}

// fromPool takes a buffer, and waits for one if the caller has a context and may block.
func (m Memory) fromPool(ctx context.Context, size int, from bufferPool) (raw *bufpool.Buffer, err error) {
	if m.device == nil {
		return nil, errNoDevice
	}
	if size < 0 || size > bufpool.MaxSize {
		return nil, fmt.Errorf("the size must be from 0 to %d", bufpool.MaxSize)
	}
	pool := m.device.Sends
	if from == readPool {
		pool = m.device.Reads
	}
	if ctx != dontWait && reactorOf(m.loop).MayWait() == nil {
		raw, err = pool.GetContext(ctx, size, bufpool.Newcomer)
	} else {
		raw, err = pool.Get(size, bufpool.Newcomer)
	}
	if err != nil {
		return nil, errors.Join(m.device.Err(), err)
	}
	return raw, nil
}
