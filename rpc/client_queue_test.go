package rpc

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func queueOf(sizes ...int) (*waitQueue, []*attempt) {
	q, all := new(waitQueue), make([]*attempt, len(sizes))
	for i, size := range sizes {
		all[i] = &attempt{bulkBytes: size, id: uint32(i), dequeued: make(chan struct{}, 1)}
		q.push(all[i])
	}
	return q, all
}

func TestTheOldestGoesFirstButOnlySmallCallsPassABulkOne(t *testing.T) {
	q, _ := queueOf(0, 5, 0, 9, 0, 1, 0)
	room := budget{limit: 8}
	var served []uint32
	q.wake(func(a *attempt) bool {
		fits := room.take(a.bulkBytes)
		if fits {
			served = append(served, a.id)
		}
		return fits
	})
	assert.Equal(t, []uint32{0, 1, 2, 4, 6}, served)
	assert.Equal(t, 2, q.length())
}

func TestGivingUpCostsTheSameHoweverManyCallsWait(t *testing.T) {
	sizes := make([]int, 40000)
	for i := range sizes {
		sizes[i] = 1 << 20
	}
	q, all := queueOf(sizes...)
	looks := 0
	for _, a := range all {
		q.remove(a)
		q.wake(func(*attempt) bool {
			looks++
			return false
		})
	}
	assert.Less(t, looks, len(all))
}
