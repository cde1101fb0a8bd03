package qpactor

import (
	"cmp"
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	// Below this budget, managed connections with receive queues of their own take
	// small ones, so that hundreds fit.
	tightBudget = 64 << 20
	// From this budget on, a shared queue reaches its full depth with larger receives too. They give
	// a long message a wider window and fewer requests, and cost a connection no deeper rings.
	ampleBudget = 128 << 20
)

// mostSGEs is how many pieces one request gathers. More would enlarge a NIC's send ring.
const mostSGEs = 4

// depths is how much each side of a connection may have under way.
type depths struct {
	// window is how many messages or frames the peer may send ahead.
	window int
	// serves and issues count READs and atomics.
	serves, issues int
}

// fitter picks sizes that a device allows, and gathers the errors of those that the user chose.
type fitter struct {
	device string
	err    error
}

func (f *fitter) fit(field string, chosen, byDefault, limit int) int {
	if chosen > limit {
		f.err = errors.Join(f.err, &verbs.LimitError{Field: field, Value: int64(chosen), Limit: int64(limit), Of: f.device})
	}
	return min(orNone(chosen, byDefault), limit)
}

// deepestSendQueue returns the device's limit for requests of the size that spec has.
func deepestSendQueue(info *provider.DeviceInfo, spec queues.LinkSpec) int {
	limits := provider.QPLimits{SendSGE: spec.SendSGE, Inline: spec.Inline}
	return min(info.MaxSendDepth(provider.QPType(spec.Type), limits), info.MaxCQEntries/2)
}

// fitTo sizes a connection's queues for a device.
func (s *settings) fitTo(d *queues.Traits) (queues.LinkSpec, depths, error) {
	info, f := &d.Info, fitter{device: d.Info.Name}
	spec := queues.LinkSpec{
		Type:    verbs.RC,
		SendSGE: min(mostSGEs, info.MaxSGE),
		Inline:  f.fit("Config.InlineSize", s.InlineSize, 80, info.MaxInline),
	}
	spec.SendDepth = f.fit("Config.SendDepth", s.SendDepth, 32, deepestSendQueue(info, spec))
	deep := depths{serves: f.fit("Config.ReadDepth", s.ReadDepth, 16, info.MaxResponderResources)}
	deep.issues = min(deep.serves, info.MaxInitiatorDepth)
	waits := d.Can(provider.CapWaitsForReceive)

	if s.Raw {
		// Where an overrun ends the connection without a word, a spare receive that has been used is the sign.
		spare := 1
		if waits {
			spare = 0
		}
		deep.window = f.fit("Config.RecvDepth", s.RecvDepth, 16, info.MaxQueueDepth-spare)
		spec.RecvDepth, spec.RecvSize = deep.window+spare, cmp.Or(s.RecvSize, 4<<10)
		return spec, deep, f.err
	}

	spec.RecvLead = wire.HeaderSize
	spec.Shared = waits && d.Can(provider.CapSRQ) && s.SharedRecvDepth >= 0
	size, window := 8<<10, 32
	switch budget := d.Budgets.Limit(); {
	case spec.Shared && budget >= ampleBudget:
		// Where messages can fill a window, the next one goes on while the last one's credits come back.
		if size = 32 << 10; s.MaxMessageSize >= window*size {
			window *= 2
		}
	case !spec.Shared && budget < tightBudget:
		size, window = 1<<10, 8
	}
	spec.RecvSize = cmp.Or(s.RecvSize, size)
	deep.window = f.fit("Config.RecvDepth", s.RecvDepth, window, info.MaxQueueDepth-wire.ControlWindow)
	spec.RecvDepth = deep.window + wire.ControlWindow
	if spec.Shared {
		// A ring may be rounded up to twice its depth, and its CQ needs room for it twice over.
		spec.RecvDepth = f.fit("Config.SharedRecvDepth", s.SharedRecvDepth, d.SharedDepth(spec.RecvSize), min(info.MaxSRQDepth, info.MaxCQEntries/5))
	}
	return spec, deep, f.err
}
