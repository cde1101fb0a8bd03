//go:build linux

package engine

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// fakeRings always have work, or never.
type fakeRings struct {
	busy, awaited, resting bool
	polls                  int
}

func (f *fakeRings) Poll(*Engine) RingsState {
	f.polls++
	f.resting = false
	if f.busy {
		return RingsWorked
	}
	return RingsIdle
}

func (f *fakeRings) Rest(*Engine)         { f.resting = true }
func (f *fakeRings) Awaited(*Engine) bool { return f.awaited }

func listFakes(e *Engine, count int) []fakeRings {
	fakes := make([]fakeRings, count)
	for i := range fakes {
		e.rings.add(e, &Watch{Rings: &fakes[i], RecvEngine: e, SendEngine: e})
	}
	return fakes
}

func TestIdleRingsRestAndAreNotPolledAgain(t *testing.T) {
	e := new(Engine)
	fakes := listFakes(e, 500)
	fakes[7].busy = true
	for range 4 * maxIdlePolls {
		assert.True(t, e.rings.poll(e))
	}
	for i, f := range fakes {
		if f.busy {
			assert.Equal(t, fakeRings{busy: true, polls: 4 * maxIdlePolls}, f)
		} else {
			assert.Equal(t, fakeRings{resting: true, polls: maxIdlePolls}, f, "rings %d", i)
		}
	}
}

func TestOnlyAwaitedRingsRestAndOnlyAShortListKeepsThem(t *testing.T) {
	for count, wantListed := range map[int]int{shortList: shortList, shortList + 1: shortList} {
		e := new(Engine)
		fakes := listFakes(e, count)
		fakes[0].awaited = true
		e.RestAwaited()
		assert.True(t, fakes[0].resting)
		assert.False(t, fakes[1].resting)
		assert.Len(t, e.rings.listed, wantListed)
	}
}
