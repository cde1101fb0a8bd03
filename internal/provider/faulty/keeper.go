package faulty

import "github.com/rdmaloop/rdmaloop/internal/provider"

// KeepDatagrams implements provider.DatagramKeeper, if the wrapped QP does.
func (q *qp) KeepDatagrams(lost func(count uint64)) {
	if keeper, ok := q.inner.(provider.DatagramKeeper); ok {
		keeper.KeepDatagrams(lost)
	}
}
