package qpactor

import (
	"fmt"
	"iter"
	"time"

	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// After a fail-over the kernel moves the address between its devices' tables in
// the background, so each attempt to bind again begins with a pause.
const (
	rebindPause    = 100 * time.Millisecond
	rebindAttempts = 50
)

// activePorts yields the ports that are up, and leaves out what cannot be queried. It may block.
func activePorts(p *verbs.Provider) iter.Seq2[*verbs.Device, verbs.PortInfo] {
	return func(yield func(*verbs.Device, verbs.PortInfo) bool) {
		devices, _ := p.Devices()
		for _, device := range devices {
			for number := range device.Info().Ports {
				if port, err := device.Port(uint8(number + 1)); err == nil && port.State == verbs.PortActive && !yield(device, port) {
					return
				}
			}
		}
	}
}

// warnIfUnreachable is for a wildcard listener, which the kernel grants even when no port could bring it a request.
func (ln *Listener) warnIfUnreachable() {
	if !ln.addr.Addr().IsUnspecified() || !ln.reactor.Log.Core().Enabled(zap.WarnLevel) {
		return
	}
	for _, port := range activePorts(ln.reactor.Provider) {
		if len(port.Addrs) > 0 {
			return
		}
	}
	ln.reactor.Log.Warn("listening, but no RDMA port is up and has an IP address, so nobody can connect yet; "+
		"run `rdmaloop doctor`, or set RDMALOOP_PROVIDER=soft to run without one", zap.Stringer("address", ln.addr))
}

// rebind replaces the listener's id after a bond's fail-over. The old one stays
// with its device, which gets no more requests if the bond spans two. It blocks.
func (ln *Listener) rebind() {
	var err error
	for range rebindAttempts {
		select {
		case <-ln.done:
			return
		case <-time.After(rebindPause):
		}
		if err = ln.replaceID(); err == nil {
			return
		}
	}
	ln.reactor.Log.Warn("a listener could not follow its address", zap.Stringer("address", ln.addr), zap.Error(err))
	ln.end(fmt.Errorf("its address moved in a fail-over, and could not be bound again: %w", err))
}

func (ln *Listener) replaceID() error {
	ln.mu.Lock()
	defer ln.mu.Unlock()
	if ln.err != nil {
		return nil
	}
	return ln.listenLocked(ln.addr)
}
