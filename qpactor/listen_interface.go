package qpactor

import (
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/internal/netif"
	"github.com/rdmaloop/rdmaloop/internal/netns"
	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// followInterface has a listener on one address bind it again when another interface gets that address, as when a
// VLAN is deleted and made again. The kernel's CM would refuse every request from then on, and say nothing. It is slow.
func (ln *Listener) followInterface() {
	addr, device := ln.addr.Addr(), ln.ID().Device()
	// A socket is tied to an interface only by a zone.
	if device == nil || addr.Zone() == "" && ln.r.Queues.Traits(device).Has(provider.QuirkHostTCP) {
		return
	}
	// A rebind runs among ordinary goroutines, so it cannot serve a thread that has entered another namespace.
	if namespace, err := netns.OfCaller(); namespace != nil || err != nil {
		namespace.Close()
		return
	}
	stop, err := netif.Follow(nil, addr, func(change netif.Change) {
		if change.Arrived {
			ln.r.Lanes.Blocking.Go(ln.rebind)
		}
	})
	if err != nil {
		ln.r.Log.Warn("a listener will not notice if its interface is replaced", zap.Stringer("address", ln.addr), zap.Error(err))
		return
	}
	go func() {
		<-ln.done
		stop()
	}()
}
