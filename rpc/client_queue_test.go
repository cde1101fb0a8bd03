package rpc

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func lineOf(weights ...int) (*line, []*attempt) {
	l, all := new(line), make([]*attempt, len(weights))
	for i, weight := range weights {
		all[i] = &attempt{weight: weight, id: uint32(i), wake: make(chan struct{}, 1)}
		l.join(all[i])
	}
	return l, all
}

func TestTheOldestGoesFirstButOnlySmallCallsPassABulkOne(t *testing.T) {
	l, _ := lineOf(0, 5, 0, 9, 0, 1, 0)
	room := budget{limit: 8}
	var served []uint32
	l.serve(func(a *attempt) bool {
		fits := room.take(a.weight)
		if fits {
			served = append(served, a.id)
		}
		return fits
	})
	assert.Equal(t, []uint32{0, 1, 2, 4, 6}, served)
	assert.Equal(t, 2, l.length())
}

func TestGivingUpCostsTheSameHoweverManyCallsWait(t *testing.T) {
	weights := make([]int, 40000)
	for i := range weights {
		weights[i] = 1 << 20
	}
	l, all := lineOf(weights...)
	looks := 0
	for _, a := range all {
		l.leave(a)
		l.serve(func(*attempt) bool {
			looks++
			return false
		})
	}
	assert.Less(t, looks, len(all))
}
