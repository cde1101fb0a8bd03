package bufpool

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestALentBufferReturnsOnceItHasNoOwnerAndNoHold(t *testing.T) {
	drop := func(b *Buffer, _ Ticket) bool {
		b.Drop()
		return true
	}
	lendAgain := func(b *Buffer, old Ticket) bool { return b.Lend() != old }
	hold, take, release, owned := (*Buffer).Hold, (*Buffer).Take, (*Buffer).Release, (*Buffer).Owned
	// Each step uses the first loan's ticket. returns counts the buffer's returns so far.
	type step struct {
		call    func(*Buffer, Ticket) bool
		ok      bool
		returns int
	}
	for name, steps := range map[string][]step{
		"a release":                   {{owned, true, 0}, {release, true, 1}, {owned, false, 1}},
		"a second release":            {{release, true, 1}, {release, false, 1}},
		"a hold ends first":           {{hold, true, 0}, {drop, true, 0}, {owned, true, 0}, {release, true, 1}},
		"holds outlast the owner":     {{hold, true, 0}, {hold, true, 0}, {release, true, 0}, {drop, true, 0}, {drop, true, 1}},
		"a take":                      {{take, true, 0}, {release, false, 0}, {hold, false, 0}, {drop, true, 1}},
		"a ticket of an earlier loan": {{release, true, 1}, {lendAgain, true, 1}, {release, false, 1}, {hold, false, 1}},
	} {
		returns := 0
		b := Adopt(nil, func(*Buffer) { returns++ })
		ticket := b.Lend()
		for i, s := range steps {
			assert.Equal(t, s.ok, s.call(b, ticket), "%s, step %d", name, i)
			assert.Equal(t, s.returns, returns, "%s, step %d", name, i)
		}
	}
}

func TestEachSizeIsInTheSmallestClassThatHoldsIt(t *testing.T) {
	require.Equal(t, 64, classSize(classOf(0)))
	require.Equal(t, 80<<10, classSize(coarseClasses))
	require.Equal(t, MaxSize, classSize(classCount-1))
	for class := range classCount {
		require.Equal(t, class, classOf(classSize(class)))
		require.Equal(t, class+1, classOf(classSize(class)+1))
	}
}
