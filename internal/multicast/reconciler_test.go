package multicast

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

var (
	epoch    = time.Unix(1000, 0)
	doubling = Backoff{Initial: time.Second, Max: 3 * time.Second}
	never    = Backoff{Initial: -1}
)

// fixture is a Reconciler on a fake clock.
type fixture struct {
	*testing.T
	Reconciler
	now time.Time
}

// A step reports one event to the fixture, or checks its next action.
type step func(f *fixture)

func want(b Backoff) step { return func(f *fixture) { require.NoError(f, f.Want(b)) } }
func next(a Action) step  { return func(f *fixture) { require.Equal(f, a, f.Next(f.now)) } }
func lost(l Loss) step    { return func(f *fixture) { require.Equal(f, l, f.Lost(f.now)) } }
func failed(l Loss) step  { return func(f *fixture) { require.Equal(f, l, f.JoinFailed(f.now)) } }

func wantAgain(f *fixture)  { require.ErrorIs(f, f.Want(never), ErrJoined) }
func unwant(f *fixture)     { f.Unwant() }
func requested(f *fixture)  { f.JoinRequested() }
func left(f *fixture)       { f.Left() }
func confirmed(f *fixture)  { require.False(f, f.Confirmed()) }
func restored(f *fixture)   { require.True(f, f.Confirmed()) }
func needsLeave(f *fixture) { require.True(f, f.NeedsLeave()) }

func networkBack(affected bool) step {
	return func(f *fixture) { require.Equal(f, affected, f.NetworkRestored()) }
}

func elapse(d time.Duration) step { return func(f *fixture) { f.now = f.now.Add(d) } }

// waits checks that the next join is exactly d away, and lets that time pass.
func waits(d time.Duration) step {
	dueAfter := func(f *fixture) { require.Equal(f, f.now.Add(d), f.RetryAt()) }
	return all(next(Wait), dueAfter, elapse(d-1), next(Wait), elapse(1))
}

func all(steps ...step) step {
	return func(f *fixture) {
		for _, s := range steps {
			s(f)
		}
	}
}

func TestReconciler(t *testing.T) {
	joins := all(next(Join), requested)
	leaves := all(next(Leave), next(None), left)
	isMember := all(want(doubling), joins, confirmed, next(None))
	hasDropped := all(isMember, lost(Rejoining), leaves)

	for name, steps := range map[string][]step{
		"the zero value has nothing to keep": {next(Forget), lost(Ignored), confirmed, next(Forget)},
		"a join and a leave":                 {isMember, needsLeave, unwant, leaves, next(Forget)},
		"one membership at a time": {
			want(doubling), wantAgain, joins, confirmed, wantAgain, lost(Rejoining), wantAgain,
		},
		"a membership that ends early never joins": {want(doubling), unwant, next(Forget)},
		"a leave waits for the call that joins": {
			want(doubling), next(Join), unwant, next(None), requested, leaves, next(Forget),
		},
		"the answer overtakes the call": {want(doubling), next(Join), confirmed, requested, next(None)},
		"a new membership gets its own join": {
			isMember, unwant, want(doubling), leaves, joins, confirmed, next(None),
		},
		"the answer to an old join does not confirm a new membership": {
			want(doubling), joins, unwant, want(doubling), confirmed, leaves, joins, lost(FirstJoinFailed),
		},
		"the failure of an old join does not end a new membership": {
			want(doubling), next(Join), unwant, want(doubling), failed(Ignored), joins,
		},
		"a failed call leaves nothing": {want(doubling), next(Join), failed(FirstJoinFailed), next(Forget)},
		"a refused join must be left":  {want(doubling), joins, lost(FirstJoinFailed), leaves, next(Forget)},
		"a leave that has not returned is still needed at the close": {
			isMember, unwant, next(Leave), needsLeave,
		},
		"a loss is reported once": {isMember, lost(Rejoining), lost(Ignored), leaves, waits(time.Second)},
		"a loss during a call that fails is reported once": {
			hasDropped, waits(time.Second), next(Join), lost(Rejoining), failed(Ignored), waits(2 * time.Second),
		},
		"a loss ends a membership that may not rejoin": {
			want(never), joins, confirmed, lost(Ended), leaves, next(Forget),
		},
		"the wait doubles up to its limit": {
			hasDropped, waits(time.Second),
			next(Join), failed(Rejoining), waits(2 * time.Second),
			joins, lost(Rejoining), leaves, waits(3 * time.Second),
			next(Join), failed(Rejoining), waits(3 * time.Second),
		},
		"the wait runs during the leave": {
			isMember, lost(Rejoining), next(Leave), elapse(time.Second), left, joins,
		},
		"a rejoin resets the wait": {
			hasDropped, waits(time.Second), joins, restored, confirmed, lost(Rejoining), leaves, waits(time.Second),
		},
		"the network's return ends and resets the wait": {
			hasDropped, networkBack(true), next(Join), failed(Rejoining), waits(time.Second),
		},
		"the end of an earlier wait does not shorten a later one": {
			hasDropped, elapse(time.Second / 2), networkBack(true), next(Join), failed(Rejoining), waits(time.Second),
		},
		"the network's return leaves a member alone": {isMember, networkBack(false), next(None)},
		"a leave ends the wait":                      {hasDropped, unwant, next(Forget)},
		"a new membership does not inherit the wait": {hasDropped, unwant, want(doubling), joins, confirmed},
	} {
		t.Run(name, func(t *testing.T) { all(steps...)(&fixture{T: t, now: epoch}) })
	}
}

// simulation plays the user and the CM. It keeps its own record of both, and calls Next only when
// an endpoint would: after an event, and when a Wait ends.
type simulation struct {
	fixture
	// membership numbers the user's present membership, and is 0 if there is none. joinedFor is the
	// membership for which the CM has a join, and is 0 if it has none.
	membership, joinedFor, made int
	// answerDue is set while the CM owes an answer, and inGroup while its join carries traffic.
	answerDue, inGroup bool
	// established is set once the present membership has had a join confirmed.
	established bool
	call        Action
	last        Action
}

func (s *simulation) reconcile() {
	s.last = s.Next(s.now)
	switch s.last {
	case Join:
		require.Equal(s, None, s.call, "two calls at once")
		require.Zero(s, s.joinedFor, "a join on top of another")
		require.NotZero(s, s.membership, "a join that nobody wants")
		s.call = Join
		s.joinedFor = s.membership
		s.answerDue = true
	case Leave:
		require.Equal(s, None, s.call, "two calls at once")
		require.NotZero(s, s.joinedFor, "a leave without a join")
		require.False(s, s.inGroup && s.joinedFor == s.membership, "a leave of a healthy membership")
		s.call = Leave
	case Forget:
		require.Equal(s, None, s.call)
		require.Zero(s, s.joinedFor)
		require.Zero(s, s.membership)
		s.Reconciler = Reconciler{}
	case Wait:
		require.LessOrEqual(s, s.RetryAt().Sub(s.now), doubling.Max)
	}
	require.Equal(s, s.joinedFor != 0, s.NeedsLeave())
}

func (s *simulation) join(backoff Backoff) {
	err := s.Want(backoff)
	require.Equal(s, s.membership != 0, err != nil)
	if err == nil {
		s.made++
		s.membership = s.made
		s.established = false
	}
}

func (s *simulation) takeLoss(loss Loss) {
	s.answerDue = false
	s.inGroup = false
	if loss == Ignored {
		return
	}
	require.Equal(s, s.membership, s.joinedFor, "a membership was given another's failure")
	require.Equal(s, !s.established, loss == FirstJoinFailed)
	if loss != Rejoining {
		s.membership = 0
	}
}

// finishCall lets the call that is out return, and reports false if there is none.
func (s *simulation) finishCall(fails bool) bool {
	call := s.call
	s.call = None
	switch {
	case call == Join && fails:
		s.takeLoss(s.JoinFailed(s.now))
		s.joinedFor = 0
	case call == Join:
		s.JoinRequested()
	case call == Leave:
		s.Left()
		s.joinedFor = 0
		s.answerDue = false
		s.inGroup = false
	}
	return call != None
}

// answer lets the CM confirm its join, and reports false if it owes no answer.
func (s *simulation) answer() bool {
	if !s.answerDue {
		return false
	}
	s.answerDue = false
	s.inGroup = true
	current := s.joinedFor == s.membership
	require.Equal(s, current, s.HasCurrentJoin())
	require.Equal(s, current && s.established, s.Confirmed())
	s.established = s.established || current
	return true
}

func (s *simulation) randomEvent(random *rand.Rand) {
	switch random.IntN(12) {
	case 0:
		s.join(never)
	case 1, 2:
		s.join(doubling)
	case 3:
		s.Unwant()
		s.membership = 0
	case 4, 5, 6:
		s.finishCall(random.IntN(4) == 0)
	case 7, 8:
		s.answer()
	case 9:
		s.takeLoss(s.Lost(s.now))
	case 10:
		s.NetworkRestored()
	case 11:
		s.now = s.now.Add(time.Duration(random.Int64N(int64(doubling.Max))))
	}
}

// progress makes one thing that is pending succeed, and reports false if nothing is pending.
func (s *simulation) progress() bool {
	if s.last == Wait {
		s.now = s.RetryAt()
		return true
	}
	return s.finishCall(false) || s.answer()
}

func TestAnyOrderOfEventsConverges(t *testing.T) {
	// The longest way is a stale join's call, its leave, a wait, and a new join's call and answer.
	const mostSteps = 5
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := &simulation{fixture: fixture{T: t, now: epoch}}
		func() {
			defer func() {
				if t.Failed() {
					t.Logf("seed %d", seed)
				}
			}()
			for range random.IntN(60) {
				s.randomEvent(random)
				// The reactor may see several events before it gets to the group.
				if random.IntN(3) > 0 {
					s.reconcile()
				}
			}
			s.reconcile()
			for steps := 1; s.progress(); steps++ {
				require.LessOrEqual(t, steps, mostSteps)
				s.reconcile()
			}
			require.Equal(t, s.membership, s.joinedFor)
			require.Equal(t, s.membership != 0, s.inGroup)
			require.Equal(t, s.membership == 0, s.last == Forget)
		}()
	}
}
