package qpactor

import (
	"cmp"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file turns a Config into the sizes of a connection's queues on one device.

// The defaults for the fields of Config that have these names.
const (
	defaultInlineSize   = 80
	defaultSendDepth    = 32
	defaultReadDepth    = 16
	defaultRawRecvDepth = 16
	defaultRawRecvSize  = 4 << 10
)

// deepQueues is a managed connection's default SendDepth and ReadDepth on a device that pins
// nothing. A queue there takes memory only as it fills, and each wait for room costs system calls.
const deepQueues = 128

// A managed connection's defaults depend on how much memory the process can register.
const (
	// Below tightBudget, connections with receive queues of their own take small ones, so that
	// hundreds of them fit.
	tightBudget = 64 << 20
	// From ampleBudget on, a shared queue can reach its full depth even with large receives. Those
	// give a long message a wider window and fewer requests, and need no deeper rings.
	ampleBudget = 128 << 20
)

// mostSGEs is how many pieces one request may gather. More would enlarge a NIC's send ring.
const mostSGEs = 4

// depths is how much each side of a connection may have under way.
type depths struct {
	// window is how many messages or frames the peer may send ahead of the handler.
	window int
	// serves and issues are how many READs and atomics this side answers, and makes, at once.
	serves int
	issues int
}

// fitTo sizes a connection's queues for a device. It fails if the user has chosen a size that the
// device does not allow.
func (s *settings) fitTo(device *queues.Traits) (queues.LinkSpec, depths, error) {
	info := &device.Info
	f := fitter{device: info.Name}
	spec := queues.LinkSpec{Type: verbs.RC, SendSGE: min(mostSGEs, info.MaxSGE)}
	spec.Inline = f.fit("Config.InlineSize", s.InlineSize, defaultInlineSize, info.MaxInline)
	sendDepth, readDepth := s.defaultDepths(device)
	spec.SendDepth = f.fit("Config.SendDepth", s.SendDepth, sendDepth, deepestSendQueue(info, spec))

	var d depths
	d.serves = f.fit("Config.ReadDepth", s.ReadDepth, readDepth, info.MaxResponderResources)
	d.issues = min(d.serves, info.MaxInitiatorDepth)
	if s.Raw {
		d.window = s.fitRawReceives(&f, device, &spec)
	} else {
		d.window = s.fitManagedReceives(&f, device, &spec)
	}
	return spec, d, f.err
}

// defaultDepths returns the default SendDepth and ReadDepth. A raw connection's are the same on all
// devices, because its peer may be a program that accepts with whatever depths it is offered.
func (s *settings) defaultDepths(device *queues.Traits) (send, read int) {
	if s.Raw || device.Can(provider.CapPinsMemory) {
		return defaultSendDepth, defaultReadDepth
	}
	return deepQueues, deepQueues
}

// fitRawReceives fills in the receive side of spec, and returns the window.
func (s *settings) fitRawReceives(f *fitter, device *queues.Traits, spec *queues.LinkSpec) (window int) {
	// A device that does not wait for a receive ends an overrun connection without saying why. One
	// extra receive is posted there, so that finding it used shows the reason.
	extra := 0
	if !device.Can(provider.CapWaitsForReceive) {
		extra = 1
	}
	window = f.fit("Config.RecvDepth", s.RecvDepth, defaultRawRecvDepth, device.Info.MaxQueueDepth-extra)
	spec.RecvDepth = window + extra
	spec.RecvSize = cmp.Or(s.RecvSize, defaultRawRecvSize)
	return window
}

// fitManagedReceives fills in the receive side of spec, and returns the window.
func (s *settings) fitManagedReceives(f *fitter, device *queues.Traits, spec *queues.LinkSpec) (window int) {
	info := &device.Info
	spec.RecvLead = wire.HeaderSize
	spec.Shared = device.Can(provider.CapWaitsForReceive) && device.Can(provider.CapSRQ) && s.SharedRecvDepth >= 0
	size, window := s.managedDefaults(spec.Shared, device.Budgets.Limit())
	spec.RecvSize = cmp.Or(s.RecvSize, size)
	window = f.fit("Config.RecvDepth", s.RecvDepth, window, info.MaxQueueDepth-wire.ControlWindow)
	if !spec.Shared {
		spec.RecvDepth = window + wire.ControlWindow
		return window
	}
	// A driver may round the ring up to twice its depth, and the CQ needs room for that twice over.
	// A fifth of the largest CQ leaves the rest for sends.
	deepest := min(info.MaxSRQDepth, info.MaxCQEntries/5)
	spec.RecvDepth = f.fit("Config.SharedRecvDepth", s.SharedRecvDepth, device.SharedDepth(spec.RecvSize), deepest)
	return window
}

// managedDefaults returns the default RecvSize and RecvDepth. budget is how much can be registered.
func (s *settings) managedDefaults(shared bool, budget int64) (size, window int) {
	const largeFrame, usualWindow = 32 << 10, 32
	switch {
	case shared && budget >= ampleBudget && s.MaxMessageSize >= usualWindow*largeFrame:
		// One message can fill the usual window. With twice that window, the next message can go on
		// while the credits of the previous message come back.
		return largeFrame, 2 * usualWindow
	case shared && budget >= ampleBudget:
		return largeFrame, usualWindow
	case !shared && budget < tightBudget:
		return 1 << 10, 8
	}
	return 8 << 10, usualWindow
}
