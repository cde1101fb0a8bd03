//go:build linux

package engine

import "sync"

// Host holds what the engines of one device share. Those are the pump, and the engine of the CQs
// that have no channel. Each exists only while they have users, so an unused provider has no
// goroutine or descriptor. The zero value is ready, and any goroutine may use it.
type Host struct {
	// BeforePumpStops, if not nil, is called each time that the pump loses its last user. It is set
	// before the host is used.
	BeforePumpStops func()

	pump   refCounted[Pump]
	polled refCounted[Engine]
}

// AcquirePump returns the pump, and starts it if need be. It runs until the matching ReleasePump.
func (h *Host) AcquirePump() (*Pump, error) { return h.pump.acquire(startPump) }

// ReleasePump ends one AcquirePump. The last call waits for the pump's goroutine to end.
func (h *Host) ReleasePump() error {
	return h.pump.release(func(p *Pump) error {
		if h.BeforePumpStops != nil {
			h.BeforePumpStops()
		}
		return p.stop()
	})
}

// AcquirePolled returns the engine of the CQs that have no completion channel.
func (h *Host) AcquirePolled() (*Engine, error) { return h.polled.acquire(h.NewEngine) }

// ReleasePolled ends one AcquirePolled. The last call closes the engine.
func (h *Host) ReleasePolled() error { return h.polled.release((*Engine).Close) }

// refCounted is a resource that its first user creates and its last user destroys.
type refCounted[T any] struct {
	mu    sync.Mutex
	value *T
	users int
}

func (r *refCounted[T]) acquire(create func() (*T, error)) (*T, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.users == 0 {
		value, err := create()
		if err != nil {
			return nil, err
		}
		r.value = value
	}
	r.users++
	return r.value, nil
}

func (r *refCounted[T]) release(destroy func(*T) error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.users--
	if r.users > 0 {
		return nil
	}
	value := r.value
	r.value = nil
	return destroy(value)
}
