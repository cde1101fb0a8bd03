//go:build cgo && linux

package rdmacore

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
)

// object is the lifetime of a verbs object.
//
// A slow method runs inside use, which Close waits for. Post, Poll and Arm
// instead hold one of the device's gates, which Close passes through once it has set closed. Either
// way nothing is inside the C object by the time it is destroyed.
type object struct {
	device *device
	closed atomic.Bool
	// gate is its first parent's, so that the objects of one loop share few gates, and those of two none.
	gate gate

	mu       sync.RWMutex
	children atomic.Int32
	parents  []*object
}

// open ties a new object to its device and parents, and runs create. They stay
// open until the object closes.
func (o *object) open(d *device, create func() error, parents ...*object) error {
	for _, parent := range parents {
		if parent.closed.Load() {
			return net.ErrClosed
		}
		if parent.device != d {
			return errForeign
		}
	}
	if err := d.hold(); err != nil {
		return err
	}
	o.device = d
	if len(parents) > 0 {
		o.gate = parents[0].gate
	} else {
		o.gate = d.gates.assign()
	}
	o.parents = make([]*object, 0, len(parents))
	for _, parent := range parents {
		if err := parent.addChild(); err != nil {
			o.letGo()
			return err
		}
		o.parents = append(o.parents, parent)
	}
	err := create()
	if err != nil {
		o.letGo()
	}
	return err
}

// addChild keeps the object from closing until children is lowered again.
func (o *object) addChild() error {
	return o.use(func() error {
		o.children.Add(1)
		return nil
	})
}

func (o *object) letGo() {
	for _, parent := range o.parents {
		parent.children.Add(-1)
	}
	o.device.release()
}

func (o *object) use(call func() error) error {
	o.mu.RLock()
	defer o.mu.RUnlock()
	if o.closed.Load() {
		return net.ErrClosed
	}
	return call()
}

// close runs destroy once, unless there are children, which dependents describes.
func (o *object) close(dependents string, destroy func() error) error {
	return o.closeIf(func() error {
		if n := o.children.Load(); n > 0 {
			return fmt.Errorf("close its %s first (%d open): %w", dependents, n, syscall.EBUSY)
		}
		return nil
	}, destroy)
}

// closeIf runs destroy once, unless ready objects.
func (o *object) closeIf(ready, destroy func() error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed.Load() {
		return nil
	}
	if err := ready(); err != nil {
		return err
	}
	o.closed.Store(true)
	o.device.gates.awaitHolders()

	defer o.letGo()
	return o.device.unlessGone(destroy())
}

// unlessGone forgives a failure to undo something that went with the device.
// The kernel says EIO once it has cut a process off from one.
func (d *device) unlessGone(err error) error {
	if errors.Is(err, syscall.EIO) || d.removed.Load() {
		return nil
	}
	return err
}

var errForeign = fmt.Errorf("an object is missing, or belongs to another device or provider: %w", syscall.EINVAL)
