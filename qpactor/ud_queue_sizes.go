package qpactor

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/queues"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	defaultDatagramSendDepth  = 64
	defaultDatagramInlineSize = 64

	// Each of a loop's first deepEndpoints gets deepRecvBytes of receives, to absorb a burst. That
	// is too much memory to pin for each of thousands, so later endpoints get shallowRecvDepth.
	deepEndpoints    = 16
	deepRecvBytes    = 4 << 20
	shallowRecvDepth = 256
)

// fitTo sizes an endpoint's queues for a device, and for the MTU of its port. endpoints is how many
// endpoints the loop has, including this one.
func (s *endpointSettings) fitTo(device *queues.Traits, mtu, endpoints int) (queues.LinkSpec, error) {
	info := &device.Info
	if !device.Can(provider.CapUD) {
		return queues.LinkSpec{}, errs.Worded(errors.ErrUnsupported,
			"%s does not support datagrams (UD) or multicast; iWARP has neither", info.Name)
	}
	sizes := fitter{device: info.Name}
	deepestRecvQueue := min(info.MaxQueueDepth, info.MaxCQEntries/2)
	recvDepth := defaultDatagramRecvDepth(device, mtu, endpoints)
	spec := queues.LinkSpec{
		Type:      verbs.UD,
		SendSGE:   1,
		RecvLead:  verbs.UDHeaderSize,
		RecvSize:  mtu,
		RecvDepth: sizes.fit("Config.RecvDepth", s.RecvDepth, recvDepth, deepestRecvQueue),
		Inline:    sizes.fit("Config.InlineSize", s.InlineSize, defaultDatagramInlineSize, info.MaxInline),
	}
	spec.SendDepth = sizes.fit("Config.SendDepth", s.SendDepth, defaultDatagramSendDepth, deepestSendQueue(info, spec))
	return spec, sizes.err
}

// defaultDatagramRecvDepth returns how many receives an endpoint gets if its config does not say.
func defaultDatagramRecvDepth(device *queues.Traits, mtu, endpoints int) int {
	const (
		// A smaller MTU than this does not make the queue any deeper.
		smallestCountedMTU = 1024
		// The receives take at most one part in budgetParts of the memory that can be registered,
		// unless that would leave fewer of them than leastDepth.
		budgetParts = 64
		leastDepth  = 16
	)
	wanted := shallowRecvDepth
	if endpoints <= deepEndpoints && !device.Has(provider.QuirkBuffersDatagrams) {
		wanted = deepRecvBytes / max(mtu, smallestCountedMTU)
	}
	affordable := max(device.Budgets.Limit()/budgetParts/int64(mtu), leastDepth)
	return int(min(affordable, int64(wanted)))
}
