//go:build linux

package cm

import (
	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

// An attempt is an RC id's handshake or a UD id's lookup. This file has what the two share.

func (i *id) Connect(param provider.ConnParam) error {
	return i.whileOpen(func() error {
		switch {
		case i.state != routeResolved:
			return errs.Invalid("an id connects once, after its route is resolved")
		case i.route.Remote.Addr().IsMulticast():
			return errs.Invalid("%v is a group, which is joined and not connected to", i.route.Remote.Addr())
		case i.reliable():
			return i.dial(param)
		}
		return i.startLookup(param)
	})
}

var errNotRequested = errs.Invalid("the id is not an unanswered request")

func (i *id) Accept(param provider.ConnParam) error {
	return i.whileOpen(func() error {
		switch {
		case i.state != requested:
			return errNotRequested
		case i.reliable():
			return i.acceptHandshake(param)
		}
		return i.acceptLookup(param)
	})
}

func (i *id) Reject(privateData []byte) error {
	return i.whileOpen(func() error {
		if i.state != requested {
			return errNotRequested
		}
		limit := datagram.MaxReplyData
		if i.reliable() {
			limit = iwarp.MaxPrivateData
		}
		if err := checkPrivateData(privateData, limit); err != nil {
			return err
		}
		i.reject(privateData)
		return nil
	})
}

func (i *id) reject(privateData []byte) {
	if i.reliable() {
		i.rejectHandshake(privateData)
	} else {
		i.answerLookup(datagram.Lookup{Outcome: datagram.Rejected, PrivateData: privateData})
	}
	i.stopAttempt()
	i.state = finished
}

func checkPrivateData(data []byte, limit int) error {
	return errs.Within("the size of the private data", len(data), 0, limit, base.DeviceName)
}

// watchAttempt calls onReady, under the manager's lock, whenever the id's socket is ready. The
// calls stop when the present attempt ends, or has become a request that awaits the user's answer.
func (i *id) watchAttempt(interest sys.Readiness, onReady func()) error {
	handshake, lookup := i.handshake, i.lookup
	return i.pump.Watch(i.fd, interest, func() {
		i.manager.mu.Lock()
		defer i.manager.mu.Unlock()
		sameAttempt := i.handshake == handshake && i.lookup == lookup
		if sameAttempt && i.state != requested {
			onReady()
		}
	})
}

// endAttempt ends an attempt that leaves no connection, and reports event. It flushes an RC QP that
// was waiting to be connected.
func (i *id) endAttempt(event provider.Event) {
	i.stopAttempt()
	i.state = finished
	if i.streamQP != nil {
		i.streamQP.FailUnlessConnected()
	}
	i.report(event)
}

// stopAttempt stops an attempt's timer, and closes the socket if the id still has it.
func (i *id) stopAttempt() {
	if i.handshake != nil {
		i.handshake.deadline.Stop()
		i.handshake = nil
	}
	if i.lookup != nil {
		i.lookup.resend.Stop()
		i.lookup = nil
	}
	i.closeSocket()
}
