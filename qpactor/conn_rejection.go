package qpactor

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/loop"
)

// A managed listener puts its reason into the private data of a rejection. This file writes that on
// the listener's side, and turns it back into an error on the dialler's side.

// rejectionFor returns the private data with which to turn a peer away for that cause. userData is
// what OnRequest gave to Reject, if it did.
func (s *settings) rejectionFor(cause error, userData []byte) []byte {
	refusal := refusalOnWire(cause, userData)
	switch {
	case !s.Raw:
		return refusal.Encode()
	case refusal.Reason == wire.ByApplication:
		return refusal.Data
	default:
		return s.RefusalData
	}
}

func refusalOnWire(cause error, userData []byte) wire.Refusal {
	_, panicked := errors.AsType[*PanicError](cause)
	switch {
	case errors.Is(cause, errRejected):
		return wire.Refusal{Reason: wire.ByApplication, Data: userData}
	case errors.Is(cause, loop.ErrClosed):
		return wire.Refusal{Reason: wire.ShuttingDown, Data: []byte("shutting down")}
	case panicked || errors.Is(cause, ErrAborted):
		// The application's errors are not for the peer to read.
		return wire.Refusal{Reason: wire.ByApplication}
	case errors.Is(cause, ErrNotManaged):
		return wire.Refusal{Reason: wire.NotManaged, Data: []byte(cause.Error())}
	case errors.Is(cause, ErrProtocol):
		return wire.Refusal{Reason: wire.BadHello, Data: []byte(cause.Error())}
	default:
		return wire.Refusal{Reason: wire.Overloaded, Data: []byte(cause.Error())}
	}
}

// explainRejection returns the error that a managed listener's rejection stands for. It returns any
// other error as it is.
func explainRejection(err error) error {
	rejection, ok := errors.AsType[*cmevents.RejectError](err)
	if !ok {
		return err
	}
	refusal, ok := wire.ParseRefusal(rejection.PrivateData)
	if !ok {
		return err
	}
	switch refusal.Reason {
	case wire.ByApplication:
		return &cmevents.RejectError{Reason: rejection.Reason, PrivateData: refusal.Data}
	case wire.NotManaged:
		return fmt.Errorf("%w: %w", cmevents.ErrRejected, ErrNotManaged)
	case wire.BadHello:
		return fmt.Errorf("%w: %w: it says %q", cmevents.ErrRejected, ErrProtocol, refusal.Data)
	case wire.Overloaded, wire.ShuttingDown:
		return fmt.Errorf("%w: it says %q", ErrOverloaded, refusal.Data)
	default:
		return fmt.Errorf("%w: it says %q", cmevents.ErrRejected, refusal.Data)
	}
}
