package main

import (
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/cmd/rdmaloop/internal/ping"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// doctorReport is the output of "doctor --json".
type doctorReport struct {
	Verdict       verdict            `json:"verdict"`
	Libraries     []libraryReport    `json:"libraries"`
	KernelDevices []string           `json:"kernel_devices"`
	Provider      providerReport     `json:"provider"`
	Devices       []deviceReport     `json:"devices"`
	LockedMemory  lockedMemory       `json:"locked_memory"`
	Connections   []connectionReport `json:"connections"`
	Problems      []problem          `json:"problems"`
}

type libraryReport struct {
	Name  string `json:"name"`
	Path  string `json:"path,omitempty"`
	Error string `json:"error,omitempty"`
}

type providerReport struct {
	Name   verbs.ProviderName `json:"name,omitempty"`
	Reason string             `json:"reason,omitempty"`
	Error  string             `json:"error,omitempty"`
}

type deviceReport struct {
	Name         string        `json:"name"`
	Driver       string        `json:"driver"`
	GUID         string        `json:"guid"`
	Capabilities string        `json:"capabilities"`
	Quirks       []quirkReport `json:"quirks"`
	// RingBytes is about how much locked memory the queues of one default connection take.
	RingBytes int          `json:"ring_bytes"`
	Ports     []portReport `json:"ports"`
}

type quirkReport struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

type portReport struct {
	Number    uint8        `json:"number"`
	State     string       `json:"state,omitempty"`
	Transport string       `json:"transport,omitempty"`
	MTU       int          `json:"mtu,omitempty"`
	Interface string       `json:"interface,omitempty"`
	Addresses []netip.Addr `json:"addresses"`
	Error     string       `json:"error,omitempty"`

	// The doctor's checks use state and link. State and Transport are their forms for the report.
	state verbs.PortState
	link  verbs.LinkLayer
}

// connectionReport describes a connection from a port to itself.
type connectionReport struct {
	Device    string        `json:"device"`
	Address   netip.Addr    `json:"address"`
	Connect   time.Duration `json:"connect_ns,omitempty"`
	RoundTrip time.Duration `json:"round_trip_ns,omitempty"`
	// Carrier is nil on a device.
	Carrier *ping.Carrier `json:"carrier,omitempty"`
	Error   string        `json:"error,omitempty"`
}

// problem is something that is wrong with the machine, and the commands that may fix it.
type problem struct {
	// Code names the kind of problem, for scripts.
	Code  string `json:"code"`
	What  string `json:"what"`
	Fixes []fix  `json:"fixes"`
}

type fix struct {
	Command string `json:"command"`
	// When says which case the command is for.
	When string `json:"when,omitempty"`
}
