//go:build linux

package base

import (
	"fmt"
	"net"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/memory"
)

// The device's name, its one port, and its limits.
const (
	DeviceName = "soft0"
	Port       = 1

	MaxQueueDepth  = 1 << 15
	MaxInline      = 256
	MaxCQEntries   = 1 << 22
	MaxObjects     = 1 << 20
	MaxReadDepth   = 128
	MaxMessageSize = 1 << 30
	// MTU is that of RoCE on ordinary Ethernet, so that a datagram is never fragmented.
	MTU = 1024
)

const (
	// Capabilities is what the device can do.
	Capabilities = provider.CapUD | provider.CapMulticast | provider.CapSRQ | provider.CapLastWQEEvent |
		provider.CapLoopbackAddress | provider.CapAcceptorSendsFirst | provider.CapSendInvalidate | softOnly
	// softOnly is what iWARP cannot negotiate. Only a peer that runs this provider is known to have
	// it.
	softOnly = provider.CapAtomics | provider.CapSendImmediate | provider.CapWriteImmediate |
		provider.CapWaitsForReceive
)

// Device is the state that all the objects of one device share. The zero value is ready, and any
// goroutine may use it.
type Device struct {
	// Engines makes the engines, which serve the QPs' sockets, and has the provider's background
	// goroutine.
	Engines engine.Host

	// mu guards the three fields below it, and every Lifetime.
	mu sync.Mutex
	// qps holds the open QPs by number.
	qps map[uint32]Transport
	// lastRC is the number of the latest RC QP, less firstRC.
	lastRC      uint32
	asyncQueues []*asyncQueue

	keys memory.KeyTable
}

// Lifetime keeps an object open while other objects depend on it. The zero value has no users.
type Lifetime struct {
	users   int
	retired bool
}

// Retain adds a user to each of objects. If any of them is closed, it fails and changes none.
func (d *Device) Retain(objects ...*Lifetime) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, object := range objects {
		if object.retired {
			return net.ErrClosed
		}
	}
	for _, object := range objects {
		object.users++
	}
	return nil
}

// Release undoes a Retain.
func (d *Device) Release(objects ...*Lifetime) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, object := range objects {
		object.users--
	}
}

// Retire marks an object as closed, and reports true to the one caller that must now free it. While
// the object has users it fails with EBUSY. dependents names those users in the error's text, as in
// "QPs".
func (d *Device) Retire(object *Lifetime, dependents string) (first bool, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if object.users > 0 {
		return false, fmt.Errorf("close its %s first: %w", dependents, syscall.EBUSY)
	}
	first = !object.retired
	object.retired = true
	return first, nil
}
