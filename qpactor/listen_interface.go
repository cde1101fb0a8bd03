package qpactor

import (
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/netif"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// followInterface has a listener on one address bind it again when that passes to another device, or if
// it is link-local to another interface. The listener would get no more requests, and no event. It is slow.
func (ln *Listener) followInterface() {
	addr, device := ln.addr.Addr(), ln.ID().Device()
	// A socket is tied to no device, and to an interface only by a zone.
	if device == nil || addr.Zone() == "" && ln.reactor.Queues.Traits(device).Has(provider.QuirkHostTCP) {
		return
	}
	// A rebind runs among ordinary goroutines, so it cannot serve a thread that has entered another namespace.
	if namespace, err := netns.OfCaller(); namespace != nil || err != nil {
		namespace.Close()
		return
	}
	stop, err := netif.Follow(nil, addr, func(change netif.Change) {
		if change.Arrived {
			ln.reactor.Lanes.Blocking.Go(ln.rebindIfStranded)
		}
	})
	if err != nil {
		ln.reactor.Log.Warn("a listener will not notice if its interface is replaced", zap.Stringer("address", ln.addr), zap.Error(err))
		return
	}
	go func() {
		<-ln.done
		stop()
	}()
}

// rebindIfStranded leaves a listener alone that hears its address on any interface of its device. It blocks.
func (ln *Listener) rebindIfStranded() {
	if id, addr := ln.ID(), ln.addr.Addr(); addr.Zone() == "" && id.Device() != nil {
		if port, err := id.Device().Port(max(id.Port(), 1)); err == nil && hasAddress(&port, addr) {
			return
		}
	}
	ln.rebind()
}
