// Package provider is the interface between rdmaloop and an RDMA stack.
//
// Every implementation keeps these rules:
//
//   - Any goroutine may call any method at any time. A closed object fails
//     with net.ErrClosed, and closing it again returns nil. Closing an object
//     that others depend on fails with EBUSY and leaves it usable. No order of
//     calls crashes or hangs.
//   - Errors wrap a syscall.Errno where the kernel would give one, and
//     errors.ErrUnsupported for what the device lacks. Callers add the
//     operation's name.
//   - A method marked "fast" never blocks, and never waits for a lock that is
//     held across a slow call: the reactor calls those. Any other may be slow.
//   - Descriptors are level-triggered and belong to their object. Next fetches
//     and acknowledges one event; false means there is none now. Readiness does
//     not promise an event.
//   - Objects are comparable, and one object is always the same value.
//   - Enumerations have the values of rdma-core's headers, and numbers are in
//     host byte order.
package provider

import "sync"

// Provider is one RDMA stack. It holds nothing that needs closing.
type Provider interface {
	// Devices lists the devices present now.
	Devices() ([]Device, error)
	// NewEventChannel opens a connection-manager channel.
	NewEventChannel() (EventChannel, error)
}

var registered sync.Map

// Register makes p selectable by name, until the returned func is called. Test
// fabrics enter this way.
func Register(name string, p Provider) (unregister func()) {
	registered.Store(name, p)
	return func() { registered.Delete(name) }
}

// Lookup finds a provider given to Register.
func Lookup(name string) (Provider, bool) {
	value, _ := registered.Load(name)
	p, ok := value.(Provider)
	return p, ok
}
