// Package provider is the interface between rdmaloop and an RDMA stack. Start with [Provider]. The
// verbs are in device.go, queues.go and work.go, and the connection manager (CM) is in cm.go.
// quirks.go lists the behaviours of particular drivers.
//
// Package rdmacore implements this interface over the kernel's stack. Package soft, "the embedded
// provider", implements it inside the process.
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
//   - A method that is called "fast" never blocks, and never waits for a lock that
//     is held across a slow call, so the goroutine that drives an event loop
//     (its reactor) may call it. Any other method may be slow.
//   - An FD method returns a level-triggered descriptor, which belongs to its
//     object. A Next method fetches and acknowledges one event, and reports false
//     if there is none now. A readable descriptor does not promise an event.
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

// registered maps names to the providers that were given to Register.
var registered sync.Map

// Register makes p selectable by name, until the returned function is called. This is how a test's
// fabric becomes a provider.
func Register(name string, p Provider) (unregister func()) {
	registered.Store(name, p)
	return func() { registered.Delete(name) }
}

// Lookup returns the provider that was registered under name.
func Lookup(name string) (Provider, bool) {
	value, _ := registered.Load(name)
	p, ok := value.(Provider)
	return p, ok
}
