//go:build linux

package soft

func (q *qp) HoldsReceive() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.receiving
}
