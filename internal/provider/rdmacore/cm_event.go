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

// translate copies a fetched event out of the library, and updates its id. It reports false if the
// event is not to be reported. errno is what rdma_get_cm_event left in C's errno. The caller holds
// c.mu, and acknowledges the event only afterwards, which keeps the C ids valid.
func (c *eventChannel) translate(from *C.struct_rdma_cm_event, errno error) (provider.Event, bool) {
	event := provider.Event{Type: provider.EventType(from.event), Status: int32(from.status)}
	// The new id of a connect request has its listener's handle at first, so this finds the
	// listener.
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
		// A step that the library took for this event has failed, and left its cause in errno.
		event.Status = statusOf(errno)
	}

	switch event.Type {
	case provider.EventConnectRequest:
		event.Listener = i
		i = c.addRequestID(i, from.id)
		event.Cause = i.updateRoute()
		if i.raw.verbs == nil {
			event.Cause = errNoGUID("the device that the request came to")
		}
	case provider.EventRejected:
		_ = i.failQP() // This fails only if the device has failed.
	case provider.EventAddrResolved:
		if err := i.updateRoute(); err != nil {
			setFailure(&event, provider.EventAddrError, err)
		}
	case provider.EventDeviceRemoval:
		if i.toldOfRemoval {
			return event, false
		}
		i.toldOfRemoval = true
		if d := i.device(); d != nil && !d.removed.Load() {
			go d.remove() // remove locks every channel, and the caller holds c.mu.
		}
	case provider.EventMulticastJoin, provider.EventMulticastError:
		event.ID = i
		ok := i.completeJoin(&event, (*C.struct_rdma_ud_param)(unsafe.Pointer(&from.param)))
		return event, ok
	default:
	}
	event.ID = i
	// Newer versions of librdmacm have further events, whose parameters this package does not know.
	if event.Type <= provider.EventTimewaitExit {
		i.copyParam(&event, from)
	}
	if event.Type == provider.EventConnectResponse && i.drivesQP() {
		i.answerConnectResponse(&event)
	}
	return event, true
}

// addRequestID makes the id for a connect request that came to listener. The caller holds c.mu.
func (c *eventChannel) addRequestID(listener *id, raw *C.struct_rdma_cm_id) *id {
	i := c.addID(listener.datagram)
	i.raw = raw
	i.fromRequest = true
	i.tos = listener.tos
	raw.context = i.handle
	return i
}

// copyParam copies the peer's private data and parameters into event.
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
	to.ResponderResources = uint8(conn.responder_resources)
	to.InitiatorDepth = uint8(conn.initiator_depth)
	to.RetryCount = uint8(conn.retry_count)
	to.RNRRetryCount = uint8(conn.rnr_retry_count)
	to.SRQ = conn.srq != 0
	to.QP = uint32(conn.qp_num)

	d := i.device()
	if event.Type != provider.EventEstablished || d == nil {
		return
	}
	switch {
	case d.quirks.Has(provider.QuirkEstablishedSwapsDepths):
		to.ResponderResources, to.InitiatorDepth = to.InitiatorDepth, to.ResponderResources
	case d.quirks.Has(provider.QuirkEstablishedLacksDepths):
		own := i.ownSettings()
		to.ResponderResources = own.responderResources
		to.InitiatorDepth = own.initiatorDepth
	}
}

func fromUDParam(param *C.struct_rdma_ud_param) provider.UDParam {
	return provider.UDParam{Path: fromAHAttr(&param.ah_attr), QP: uint32(param.qp_num), QKey: uint32(param.qkey)}
}

// setFailure turns event into one of the given type that reports err.
func setFailure(event *provider.Event, kind provider.EventType, err error) {
	event.Type = kind
	event.Status = statusOf(err)
	event.Cause = err
}

// statusOf returns the event status for an error, which is a negated errno.
func statusOf(err error) int32 {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return -int32(errno)
	}
	return -int32(syscall.EIO)
}
