//go:build cgo && linux

package rdmacore

// #include "library.h"
import "C"

import (
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// asManyAsPossible is librdmacm's depth for "the device's limit".
const asManyAsPossible = 0xff

// terms is what this side brought to the handshake.
type terms struct {
	responderResources, initiatorDepth uint8
	// rnrTimer is set if we move the QP to RTS, and not librdmacm, which cannot be given a timer.
	rnrTimer uint8
}

// offer records the terms of a connect or accept, and takes the QP from librdmacm if they need that. It needs i.mu.
func (i *id) offer(d *device, param provider.ConnParam) {
	depth := func(asked uint8, most int) uint8 { return uint8(min(int(asked), most, asManyAsPossible)) }
	i.channel.mu.Lock()
	defer i.channel.mu.Unlock()
	i.terms = terms{
		responderResources: depth(param.ResponderResources, d.info.MaxResponderResources),
		initiatorDepth:     depth(param.InitiatorDepth, d.info.MaxInitiatorDepth),
	}
	if i.qp == nil || i.datagram {
		return
	}
	i.c.qp = i.qp.c
	if param.MinRNRTimer != 0 && d.info.Transport == provider.TransportIB {
		i.terms.rnrTimer, i.c.qp = param.MinRNRTimer, nil
	}
}

// readyQP takes the QP to RTS with what the CM has agreed. It needs i.mu or channel.mu.
func (i *id) readyQP() error {
	for _, state := range []provider.QPState{provider.StateInit, provider.StateRTR, provider.StateRTS} {
		attr, mask, err := i.qpAttr(state)
		if err == nil {
			attr.min_rnr_timer = C.uint8_t(i.terms.rnrTimer)
			attr.max_dest_rd_atomic = min(attr.max_dest_rd_atomic, C.uint8_t(i.terms.responderResources))
			attr.max_rd_atomic = min(attr.max_rd_atomic, C.uint8_t(i.terms.initiatorDepth))
			err = i.qp.modify(&attr, mask)
		}
		if err != nil {
			return fmt.Errorf("make the QP ready: %w", err)
		}
	}
	return nil
}

// failQP flushes a QP that librdmacm does not know of, where it would flush its own. It needs i.mu or channel.mu.
func (i *id) failQP() error {
	if i.qp == nil || i.c.qp != nil {
		return nil
	}
	return i.qp.moveTo(provider.StateError, 0)
}

// confirm does for a connect response what librdmacm does when it has the QP. It needs channel.mu.
func (i *id) confirm(event *provider.Event) {
	err := i.readyQP()
	if err == nil {
		result, errno := C.rl_rdma_establish(i.c)
		err = check(result, errno)
	}
	event.Type = provider.EventEstablished
	if err != nil {
		_ = i.failQP() // the event carries the first failure
		event.Type, event.Status, event.Cause = provider.EventConnectError, statusOf(err), err
	}
}
