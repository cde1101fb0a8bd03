//go:build cgo && linux

package rdmacore

// #include "abi.h"
import "C"

import (
	"errors"
	"syscall"
	"unsafe"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// translate copies a fetched event out, and reports false if nobody is to see
// it. It needs c.mu. The C ids stay valid because the event is not yet acknowledged.
func (c *eventChannel) translate(from *C.struct_rdma_cm_event, errno error) (provider.Event, bool) {
	event := provider.Event{Type: provider.EventType(from.event), Status: int32(from.status)}
	// A new id starts with its listener's handle.
	i := c.ids[from.id.context]
	if i == nil {
		return event, false
	}
	if i.closed {
		if event.Type == provider.EventConnectRequest {
			i.orphans = append(i.orphans, from.id)
		}
		return event, false
	}
	if from.status == -1 && errno != nil {
		// The library's own follow-up failed, and it left the cause in errno.
		event.Status = statusOf(errno)
	}

	switch event.Type {
	case provider.EventConnectRequest:
		listener := i
		event.Listener, i = listener, c.addID(listener.datagram)
		i.c, i.requested, i.tos = from.id, true, listener.tos
		from.id.context = i.handle
		if event.Cause = i.updateRoute(); i.c.verbs == nil {
			event.Cause = errNoGUID("the device that the request came to")
		}
	case provider.EventRejected:
		_ = i.failQP() // it fails only with its device
	case provider.EventAddrResolved:
		if err := i.updateRoute(); err != nil {
			event.Type, event.Status, event.Cause = provider.EventAddrError, statusOf(err), err
		}
	case provider.EventDeviceRemoval:
		if i.toldOfRemoval {
			return event, false
		}
		i.toldOfRemoval = true
		if d := i.device(); d != nil && !d.removed.Load() {
			go d.remove()
		}
	case provider.EventMulticastJoin, provider.EventMulticastError:
		event.ID = i
		ok := i.completeJoin(&event, (*C.struct_rdma_ud_param)(unsafe.Pointer(&from.param)))
		return event, ok
	default:
	}
	event.ID = i
	if event.Type <= provider.EventTimewaitExit {
		i.copyParam(&event, from)
	}
	if event.Type == provider.EventConnectResponse && i.drivesQP() {
		i.confirm(&event)
	}
	return event, true
}

func (i *id) copyParam(event *provider.Event, from *C.struct_rdma_cm_event) {
	// Both members of the union start with the private data.
	conn := (*C.struct_rdma_conn_param)(unsafe.Pointer(&from.param))
	if conn.private_data != nil && conn.private_data_len > 0 {
		event.Conn.PrivateData = C.GoBytes(conn.private_data, C.int(conn.private_data_len))
	}
	if i.datagram {
		if event.Type == provider.EventEstablished {
			event.UD = fromUDParam((*C.struct_rdma_ud_param)(unsafe.Pointer(&from.param)))
		}
		return
	}
	to := &event.Conn
	to.ResponderResources, to.InitiatorDepth = uint8(conn.responder_resources), uint8(conn.initiator_depth)
	to.RetryCount, to.RNRRetryCount = uint8(conn.retry_count), uint8(conn.rnr_retry_count)
	to.SRQ, to.QP = conn.srq != 0, uint32(conn.qp_num)
	switch d := i.device(); {
	case event.Type != provider.EventEstablished || d == nil:
	case d.quirks.Has(provider.QuirkEstablishedSwapsDepths):
		to.ResponderResources, to.InitiatorDepth = to.InitiatorDepth, to.ResponderResources
	case d.quirks.Has(provider.QuirkEstablishedLacksDepths):
		own := i.ownTerms()
		to.ResponderResources, to.InitiatorDepth = own.responderResources, own.initiatorDepth
	}
}

func fromUDParam(param *C.struct_rdma_ud_param) provider.UDParam {
	return provider.UDParam{Path: fromAHAttr(&param.ah_attr), QP: uint32(param.qp_num), QKey: uint32(param.qkey)}
}

func statusOf(err error) int32 {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return -int32(errno)
	}
	return -int32(syscall.EIO)
}
