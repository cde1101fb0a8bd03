package memory

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// A step reports one event to a region whose registrations are named by their devices, and checks
// the answer.
type step func(t *testing.T, s *State[string])

// is returns a step that checks what a method returns.
func is(method func(*State[string]) bool, want bool) step {
	return func(t *testing.T, s *State[string]) { require.Equal(t, want, method(s)) }
}

func add(device string) step { return func(_ *testing.T, s *State[string]) { s.Add(device) } }

func deviceCloses(device string, mustFree bool) step {
	return func(t *testing.T, s *State[string]) { require.Equal(t, mustFree, s.Remove(device)) }
}

func revokes(devices ...string) step {
	return func(t *testing.T, s *State[string]) {
		got, ok := s.Revoke()
		require.True(t, ok)
		require.ElementsMatch(t, devices, got)
		require.Empty(t, s.Registrations())
		require.False(t, s.CanRegister())
	}
}

func isInUse(t *testing.T, s *State[string]) {
	before := *s
	_, ok := s.Revoke()
	require.False(t, ok)
	require.Equal(t, before, *s)
}

func frees(t *testing.T, s *State[string]) {
	require.True(t, s.CanFree())
	require.False(t, s.IsFreed())
	s.SetFreed()
	require.True(t, s.IsFreed())
}

func TestState(t *testing.T) {
	type state = State[string]
	var (
		hold         = is((*state).Hold, true)
		holdRefused  = is((*state).Hold, false)
		drop         = is((*state).Drop, false)
		dropToFree   = is((*state).Drop, true)
		closeAndWait = is((*state).Close, false)
		closeToFree  = is((*state).Close, true)
		cannotFree   = is((*state).CanFree, false)
		isOpen       = is((*state).IsOpen, true)
		isClosed     = is((*state).IsOpen, false)
	)
	for name, steps := range map[string][]step{
		"a new region is open": {isOpen, is((*state).CanRegister, true), cannotFree},
		"an unused region is freed by its close": {
			add("a"), add("b"), closeToFree, isClosed, cannotFree, revokes("a", "b"), frees,
		},
		"the last hold of an open region frees nothing": {add("a"), hold, drop, isOpen, cannotFree},
		"the last hold of a closed region frees it": {
			add("a"), hold, hold, closeAndWait, drop, closeAndWait, isInUse, dropToFree, revokes("a"), frees,
		},
		"a closed region takes no hold and no registration": {
			hold, closeAndWait, holdRefused, is((*state).CanRegister, true), dropToFree,
			is((*state).CanRegister, false),
		},
		"a hold keeps a region that has no registration": {hold, closeAndWait, revokes(), cannotFree},
		"a region is freed once":                         {closeToFree, frees, closeToFree, revokes(), cannotFree},
		"a hold prevents a revoke":                       {add("a"), hold, isInUse, drop, revokes("a")},
		"a revoked region can be held and revoked again": {add("a"), revokes("a"), isOpen, hold, revokes()},
		"a failed deregistration is tried again": {
			add("a"), add("b"), closeToFree, revokes("a", "b"), add("b"), cannotFree,
			closeToFree, revokes("b"), frees,
		},
		"a hold prevents the second try of a revoke": {add("a"), revokes("a"), add("a"), hold, isInUse},
		"a closing device finishes a close that it had failed": {
			add("a"), closeToFree, revokes("a"), add("a"), deviceCloses("a", true), frees,
		},
		"a closing device takes only its own registration": {
			add("a"), add("b"), deviceCloses("a", false), is((*state).CanRegister, true), revokes("b"),
		},
		"a closing device does not free a held region": {
			add("a"), hold, closeAndWait, deviceCloses("a", false), cannotFree, dropToFree, frees,
		},
	} {
		t.Run(name, func(t *testing.T) {
			var s state
			for _, step := range steps {
				step(t, &s)
			}
		})
	}
}

func TestPlan(t *testing.T) {
	const (
		local = verbs.AccessLocalWrite
		read  = verbs.AccessRemoteRead
		write = verbs.AccessRemoteWrite | local
	)
	for _, c := range []struct {
		origin Origin
		needed verbs.Access
		want   Plan
	}{
		{Mapped, read, Plan{Access: read | local | vetted, MayBeReadOnly: true}},
		{Mapped, write, Plan{Access: write | vetted}},
		{Supplied, 0, Plan{Access: local, MayBeReadOnly: true}},
		{Supplied, read, Plan{Access: read | local, MayBeReadOnly: true}},
		{Supplied, write, Plan{Access: write}},
		{VettedGrant, read, Plan{Access: read | vetted}},
		{VettedGrant, write, Plan{Access: write | vetted}},
		{UnvettedGrant, read, Plan{Access: read | vetted}},
		{UnvettedGrant, write, Plan{Access: write}},
	} {
		assert.Equal(t, c.want, c.origin.Plan(c.needed), "origin %d with %v", c.origin, c.needed)
	}
}

func TestCharge(t *testing.T) {
	page := os.Getpagesize()
	for _, c := range []struct {
		origin     Origin
		addr, size int
		pins       bool
		pages      int
	}{
		{Mapped, page, page, false, 1},
		{Mapped, page, page + 1, true, 2},
		{Supplied, page - 1, 1, false, 1},
		{Supplied, page - 1, 2, false, 2},
		{VettedGrant, page - 1, 2, true, 2},
		{VettedGrant, page - 1, 2, false, 0},
		{UnvettedGrant, page, 1, true, 1},
		{UnvettedGrant, page, 1, false, 0},
	} {
		assert.Equal(t, c.pages*page, c.origin.Charge(uint64(c.addr), c.size, c.pins), "%+v", c)
	}
}
