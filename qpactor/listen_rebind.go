package qpactor

import (
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/netif"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// A CM id stays with the device that it was bound on, and gets no more requests once its address
// has moved to another. This file binds a listener again when that happens. After a bond's
// fail-over the CM sends an event. After any other move it sends none, so the listener follows the
// address's network interface itself. All of this file may block.

// After a fail-over the kernel moves the address between its devices' tables in the background, so
// each attempt to bind again begins with a pause.
const (
	rebindPause    = 100 * time.Millisecond
	rebindAttempts = 50
)

// followInterface has a listener on a single address check its binding whenever that address
// appears on another interface.
func (ln *Listener) followInterface() {
	addr := ln.addr.Addr()
	device := ln.ID().Device()
	if device == nil {
		return
	}
	// A TCP socket of the host is tied to no device, and to an interface only by its address's
	// zone.
	if addr.Zone() == "" && ln.reactor.Queues.Traits(device).Has(provider.QuirkHostTCP) {
		return
	}
	// A rebind runs on an ordinary goroutine, so it cannot serve a listener that was started from a
	// thread in another network namespace.
	namespace, err := netns.OfCaller()
	// OfCaller returns nil for a thread that is in the same namespace as ordinary goroutines.
	if namespace != nil || err != nil {
		namespace.Close()
		return
	}

	stop, err := netif.Follow(nil, addr, func(change netif.Change) {
		if change.Arrived {
			ln.reactor.Lanes.Blocking.Go(ln.rebindIfAddressMoved)
		}
	})
	if err != nil {
		ln.reactor.Log.Warn("a listener will not notice if its interface is replaced",
			zap.Stringer("address", ln.addr), zap.Error(err))
		return
	}
	go func() {
		<-ln.done
		stop()
	}()
}

func (ln *Listener) rebindIfAddressMoved() {
	if !ln.stillGetsRequests() {
		ln.rebind()
	}
}

// stillGetsRequests reports whether the id still works, after its address has appeared on another
// interface. An id gets requests from any interface of its device, unless its address is
// link-local.
func (ln *Listener) stillGetsRequests() bool {
	id := ln.ID()
	addr := ln.addr.Addr()
	if addr.Zone() != "" || id.Device() == nil {
		return false
	}
	port, err := id.Device().Port(max(id.Port(), 1))
	return err == nil && hasAddress(&port, addr)
}

// rebind replaces the listener's id with one that is bound to the same address. It ends the
// listener if every attempt fails.
func (ln *Listener) rebind() {
	var err error
	for range rebindAttempts {
		select {
		case <-ln.done:
			return
		case <-time.After(rebindPause):
		}
		err = ln.replaceID()
		if err == nil {
			return
		}
	}
	ln.reactor.Log.Warn("a listener could not follow its address", zap.Stringer("address", ln.addr), zap.Error(err))
	ln.end(fmt.Errorf("its address moved in a fail-over, and could not be bound again: %w", err))
}

// replaceID makes one attempt to bind again. It does nothing if the listener has ended.
func (ln *Listener) replaceID() error {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.err != nil {
		return nil
	}
	return ln.listenLocked(ln.addr)
}
