package faulty

import (
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// DropDatagrams sets a func that is called as each datagram is posted. If it returns true, the
// datagram is lost. With nil, none is lost.
func (p *Provider) DropDatagrams(drop func() bool) { p.drop.Store(&drop) }

// withLosses returns the batch's sends, with a wrong qkey in those that are to be lost. Such a send
// completes as usual but no receiver takes it, just as on a lossy network.
func (p *Provider) withLosses(b *provider.Batch) []provider.SendWR {
	drop := p.drop.Load()
	if drop == nil || *drop == nil {
		return b.Sends
	}
	sends := slices.Clone(b.Sends)
	for _, list := range b.Lists {
		q, ok := list.QP.(*qp)
		if !ok || list.Recv || !q.datagrams {
			continue
		}
		end := min(int(list.First+list.Count), len(sends))
		for i := int(list.First); i < end; i++ {
			if (*drop)() {
				// A qkey with this bit set tells the device to use the QP's own qkey instead.
				const useOwnQKey = 1 << 31
				sends[i].RemoteKey = ^sends[i].RemoteKey &^ useOwnQKey
			}
		}
	}
	return sends
}
