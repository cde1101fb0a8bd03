package lifecycle_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
)

var (
	errFailure = errors.New("failure")
	errLater   = errors.New("later failure")
	errAbort   = errors.New("abort")
)

// event is something that happens to a Life.
type event func(*lifecycle.Life)

func opens(l *lifecycle.Life)    { l.Open() }
func endsWell(l *lifecycle.Life) { l.EndWell() }
func aborts(l *lifecycle.Life)   { l.Abort(errAbort) }

func stops(cause error) event            { return func(l *lifecycle.Life) { l.Stop(cause) } }
func enters(stage lifecycle.Stage) event { return func(l *lifecycle.Life) { l.Enter(stage) } }
func asks(intent lifecycle.Intent) event { return func(l *lifecycle.Life) { l.Ask(intent) } }

func lifeAfter(events ...event) *lifecycle.Life {
	var l lifecycle.Life
	for _, happen := range events {
		happen(&l)
	}
	return &l
}

func TestTheCauseIsTheFirstRealOne(t *testing.T) {
	for name, test := range map[string]struct {
		events []event
		want   error
	}{
		"a clean end has none":                 {[]event{opens, endsWell, stops(nil)}, nil},
		"the first failure is kept":            {[]event{opens, stops(errFailure), stops(errLater)}, errFailure},
		"a cause can come during the teardown": {[]event{opens, stops(nil), stops(errLater)}, errLater},
		"a complete close ignores failures":    {[]event{opens, endsWell, stops(errFailure)}, nil},
		"an abort is a cause":                  {[]event{opens, aborts, stops(errFailure)}, errAbort},
		"a failure comes before an abort":      {[]event{opens, stops(errFailure), aborts}, errFailure},
		"the teardown may find what came before an abort": {
			[]event{opens, stops(nil), aborts, stops(errFailure)}, errFailure,
		},
		"an abort in the teardown counts if nothing else does": {[]event{opens, stops(nil), aborts}, errAbort},
		"failures after the teardown do not count": {
			[]event{opens, stops(nil), enters(lifecycle.Delivering), stops(errLater)}, nil,
		},
		"an abort after the teardown counts, since it drops messages": {
			[]event{opens, endsWell, stops(nil), enters(lifecycle.Delivering), aborts}, errAbort,
		},
		"an abort in OnClose is too late": {[]event{opens, stops(nil), enters(lifecycle.Closed), aborts}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			assert.Equal(t, test.want, lifeAfter(test.events...).SettleCause())
		})
	}
}

func TestWhenAnActorCanStillOpen(t *testing.T) {
	for name, test := range map[string]struct {
		events []event
		opens  bool
		stage  lifecycle.Stage
	}{
		"at first":                         {nil, true, lifecycle.Open},
		"after a close was asked for":      {[]event{asks(lifecycle.Close)}, true, lifecycle.Open},
		"on data that trails a disconnect": {[]event{stops(nil)}, true, lifecycle.Stopping},
		"not after a failure":              {[]event{stops(errFailure)}, false, lifecycle.Stopping},
		"not after an abort":               {[]event{aborts}, false, lifecycle.Opening},
	} {
		t.Run(name, func(t *testing.T) {
			l := lifeAfter(test.events...)
			assert.Equal(t, test.opens, l.Open())
			assert.Equal(t, test.opens, l.HasOpened())
			assert.Equal(t, test.opens, l.OwesClose())
			assert.Equal(t, test.stage, l.Stage())
		})
	}
}

func TestArrivalsAreDroppedOnlyIfNobodyWantsThem(t *testing.T) {
	tornDown := enters(lifecycle.Delivering)
	assert.False(t, lifeAfter(opens, stops(errFailure), tornDown).DropsArrivals())
	assert.False(t, lifeAfter(stops(nil)).DropsArrivals(), "data may yet open it")
	assert.True(t, lifeAfter(stops(nil), tornDown).DropsArrivals())
	assert.True(t, lifeAfter(opens, aborts).DropsArrivals())
}

func TestNoOrderOfEventsLowersAStageOrAnIntentOrChangesACause(t *testing.T) {
	events := []event{
		opens, endsWell, aborts, stops(nil), stops(errFailure), stops(errLater),
		asks(lifecycle.CloseWrite), asks(lifecycle.Close),
		enters(lifecycle.Disconnecting), enters(lifecycle.Delivering), enters(lifecycle.Sealed), enters(lifecycle.Closed),
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		var l lifecycle.Life
		for range 8 {
			before := l
			events[random.IntN(len(events))](&l)
			require.GreaterOrEqual(t, l.Stage(), before.Stage())
			require.GreaterOrEqual(t, l.Intent(), before.Intent())
			if before.Cause() != nil {
				require.Equal(t, before.Cause(), l.Cause())
			}
		}
	}
}

func TestTheTeardownBeginsOnce(t *testing.T) {
	l := lifeAfter(opens)
	assert.True(t, l.Stop(nil))
	assert.False(t, l.Stop(errFailure))
}

func TestEveryStageHasAName(t *testing.T) {
	names := map[string]bool{}
	for stage := range lifecycle.Closed + 1 {
		assert.NotEmpty(t, stage.String())
		names[stage.String()] = true
	}
	assert.Len(t, names, int(lifecycle.Closed)+1)
}
