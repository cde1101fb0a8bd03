//go:build cgo && linux

package rdmacore

import (
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// object manages the lifetime of a verbs object, so that no call is using the C object when it is
// destroyed.
//
// A slow method runs inside the method use, and Close waits until it returns. Post, Poll and Arm
// must not wait behind a slow call, so they read-lock one shard of the device's inUse lock instead.
// Close sets closed, and then waits for everyone who holds a shard.
type object struct {
	device *device
	closed atomic.Bool
	// shard is the part of the inUse lock that this object uses. An object inherits its first
	// parent's shard. So the objects of one event loop use few shards, and two loops use different
	// shards.
	shard shard

	mu sync.RWMutex
	// children counts what keeps the object from closing: the objects that depend on it, and each
	// device.Borrow of its queues that has not been given back.
	children atomic.Int32
	parents  []*object
}

// open ties a new object to its device and parents, and runs create. The device and the parents
// stay open until the object closes.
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
		o.shard = parents[0].shard
	} else {
		o.shard = d.inUse.assign()
	}
	o.parents = make([]*object, 0, len(parents))
	for _, parent := range parents {
		if err := parent.addChild(); err != nil {
			o.releaseParents()
			return err
		}
		o.parents = append(o.parents, parent)
	}
	err := create()
	if err != nil {
		o.releaseParents()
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

// releaseParents gives up the object's hold on its parents and its device.
func (o *object) releaseParents() {
	for _, parent := range o.parents {
		parent.children.Add(-1)
	}
	o.device.release()
}

// use runs call unless the object is closed. A Close waits until call has returned.
func (o *object) use(call func() error) error {
	o.mu.RLock()
	defer o.mu.RUnlock()
	if o.closed.Load() {
		return net.ErrClosed
	}
	return call()
}

// noDependents is the argument of close for a kind of object that never has children.
const noDependents = ""

// close runs destroy once. It fails while the object has children. dependents is what the error
// calls them, such as "QPs".
func (o *object) close(dependents string, destroy func() error) error {
	prepare := func() error {
		if n := o.children.Load(); n > 0 {
			return fmt.Errorf("close its %s first (%d open): %w", dependents, n, syscall.EBUSY)
		}
		return nil
	}
	return o.closeIf(prepare, destroy)
}

// closeIf runs prepare and then destroy, unless the object is closed already. If prepare fails, the
// object stays open.
func (o *object) closeIf(prepare, destroy func() error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed.Load() {
		return nil
	}
	if err := prepare(); err != nil {
		return err
	}
	o.closed.Store(true)
	o.device.inUse.awaitHolders()

	defer o.releaseParents()
	return o.device.ignoreIfRemoved(destroy())
}

// ignoreIfRemoved drops the error of a clean-up if the device has been removed, since there is
// nothing left to clean up. The kernel reports EIO once it has cut a process off from a device.
func (d *device) ignoreIfRemoved(err error) error {
	if errors.Is(err, syscall.EIO) || d.removed.Load() {
		return nil
	}
	return err
}

var errForeign = errs.Invalid("an object is missing, or belongs to another device or provider")
