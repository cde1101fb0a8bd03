//go:build linux

package cm

import (
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/ud"
)

// Manager is the connection manager of one device. Any goroutine may use it.
type Manager struct {
	// Timeouts may be changed only before the first channel is opened.
	Timeouts Timeouts

	// device is what an id's route names.
	device provider.Device
	base   *base.Device
	rc     *rc.Service
	ud     *ud.Service

	// mu guards the state of every id and listener, and reusers.
	mu sync.Mutex
	// reusers holds the bound RC ids that allow their address to be reused.
	reusers map[*id]struct{}

	lingerers lingerers
}

// Timeouts bound every wait of the connection manager for a peer.
type Timeouts struct {
	// Request is how long a server waits for a client's request, and Reply how long a client waits
	// for the answer. Both are as in siw.
	Request, Reply time.Duration
	// CrowdedRequest replaces Request for a listener's oldest silent client, when the listener
	// needs that client's place or descriptor for another.
	CrowdedRequest time.Duration
	// ServerAccept is how long a server's stack may take to accept a TCP connection. A dial that is
	// given up keeps its socket open until the connection is this old.
	ServerAccept time.Duration
	// DescriptorShortage is how long clients wait for a listener's process to have a free
	// descriptor.
	DescriptorShortage time.Duration
	// FailureReport is the least interval between a listener's reports of failures.
	FailureReport time.Duration
	// FirstFrame is how long a server waits for a client on another iWARP stack to send first.
	// Linux's siw fails if it finds bytes behind the reply.
	FirstFrame time.Duration
	// Linger is how long a closed connection keeps sending the bytes of sends that had completed.
	Linger time.Duration
	// LingerStall is how long the peer may take nothing of those bytes before the event of a
	// Disconnect stops waiting for them.
	LingerStall time.Duration
	// LookupResend is the first interval between the tries of a datagram lookup.
	LookupResend time.Duration
}

// NewManager makes the connection manager of device, whose parts are the other arguments. It must
// be called before the device is used.
func NewManager(device provider.Device, shared *base.Device, rcService *rc.Service, udService *ud.Service) *Manager {
	m := &Manager{
		Timeouts: Timeouts{
			Request:            5 * time.Second,
			Reply:              10 * time.Second,
			CrowdedRequest:     250 * time.Millisecond,
			ServerAccept:       time.Second,
			DescriptorShortage: time.Second,
			FailureReport:      time.Second,
			FirstFrame:         300 * time.Millisecond,
			Linger:             30 * time.Second,
			LingerStall:        2 * time.Second,
			LookupResend:       100 * time.Millisecond,
		},
		device:  device,
		base:    shared,
		rc:      rcService,
		ud:      udService,
		reusers: map[*id]struct{}{},
	}
	// The provider leaves nothing running once its last channel has closed. So the sockets of ended
	// connections stop lingering when the pump stops, although they do not need the pump.
	shared.Engines.BeforePumpStops = m.lingerers.endAll
	return m
}

// eventStatus returns the Status of an event that reports err: the negated error number.
func eventStatus(err error) int32 { return -int32(sock.Errno(err)) }
