package qpactor

import (
	"cmp"
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/internal/wire"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Below this budget, managed connections with receive queues of their own take
// small ones, so that hundreds fit.
const tightBudget = 64 << 20

// shape is a Config fitted to a device.
type shape struct {
	link reactor.LinkSpec
	// window is how many messages or frames the peer may send ahead.
	window         int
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

func (s *settings) shapeOn(d *reactor.Traits) (shape, error) {
	info, f := &d.Info, fitter{device: d.Info.Name}
	sh := shape{
		link: reactor.LinkSpec{
			Type:      verbs.RC,
			SendDepth: f.fit("Config.SendDepth", s.SendDepth, 32, min(info.MaxQueueDepth, info.MaxCQEntries/2)),
			SendSGE:   min(2, info.MaxSGE),
			Inline:    f.fit("Config.InlineSize", s.InlineSize, 80, info.MaxInline),
		},
		serves: f.fit("Config.ReadDepth", s.ReadDepth, 16, info.MaxResponderResources),
	}
	sh.issues = min(sh.serves, info.MaxInitiatorDepth)
	waits := d.Can(provider.CapWaitsForReceive)

	if s.Raw {
		// Where an overrun ends the connection without a word, a spare receive that has been used is the sign.
		spare := 1
		if waits {
			spare = 0
		}
		sh.window = f.fit("Config.RecvDepth", s.RecvDepth, 16, info.MaxQueueDepth-spare)
		sh.link.RecvDepth, sh.link.RecvSize = sh.window+spare, cmp.Or(s.RecvSize, 4<<10)
		return sh, f.err
	}

	sh.link.RecvLead = wire.HeaderSize
	sh.link.Shared = waits && d.Can(provider.CapSRQ) && s.SharedRecvDepth >= 0
	size, window := 8<<10, 32
	if !sh.link.Shared && d.Budgets.Limit() < tightBudget {
		size, window = 1<<10, 8
	}
	sh.link.RecvSize = cmp.Or(s.RecvSize, size)
	sh.window = f.fit("Config.RecvDepth", s.RecvDepth, window, info.MaxQueueDepth-wire.ControlWindow)
	sh.link.RecvDepth = sh.window + wire.ControlWindow
	if sh.link.Shared {
		affordable := int(min(max(d.Budgets.Limit()/4/int64(sh.link.RecvSize), 2), 1023))
		// A ring may be rounded up to twice its depth, and its CQ needs room for it twice over.
		sh.link.RecvDepth = f.fit("Config.SharedRecvDepth", s.SharedRecvDepth, affordable, min(info.MaxSRQDepth, info.MaxCQEntries/5))
	}
	return sh, f.err
}
