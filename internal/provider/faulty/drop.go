package faulty

import (
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// DropDatagrams has drop decide, as each datagram is posted, whether it is lost. Nil means that none is.
func (p *Provider) DropDatagrams(drop func() bool) { p.drop.Store(&drop) }

// withLosses returns the batch's sends, in which those to lose have a wrong qkey.
// So they complete as usual and no receiver takes them, as on a lossy network.
func (p *Provider) withLosses(b *provider.Batch) []provider.SendWR {
	drop := p.drop.Load()
	if drop == nil || *drop == nil {
		return b.Sends
	}
	sends := slices.Clone(b.Sends)
	for _, list := range b.Lists {
		if q, ok := list.QP.(*qp); !ok || list.Recv || !q.datagrams {
			continue
		}
		for i := int(list.First); i < min(int(list.First+list.Count), len(sends)); i++ {
			if (*drop)() {
				// With the top bit set, a device would use the QP's own qkey.
				sends[i].RemoteKey = ^sends[i].RemoteKey &^ (1 << 31)
			}
		}
	}
	return sends
}
