package fallback_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/fallback"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

var (
	errSilent  = errors.New("silent")
	errRefused = &qpactor.Error{Op: "dial", Err: qpactor.ErrOverloaded}
)

// way waits a second for its turn. It ends with err after so long, and its connection is its name.
func way(name, server string, takes time.Duration, err error) fallback.Candidate[string] {
	return fallback.Candidate[string]{Server: server, Delay: time.Second, Dial: func(ctx context.Context) (string, error) {
		select {
		case <-time.After(takes):
			return name, err
		case <-ctx.Done():
			return name, ctx.Err()
		}
	}}
}

func TestARaceTellsEachOutcomeAsItComes(t *testing.T) {
	const s, ms = time.Second, time.Millisecond
	type ways = []fallback.Candidate[string]
	for name, c := range map[string]struct {
		ways ways
		want []string
	}{
		"the first opens in time":         {ways{way("a", "x", ms, nil), way("b", "x", 0, nil)}, []string{"a 1ms"}},
		"a failure ends the delay":        {ways{way("a", "x", ms, errSilent), way("b", "x", ms, nil)}, []string{"a 1ms", "b 2ms"}},
		"a slow dial goes on":             {ways{way("a", "x", 5*s, nil), way("b", "x", ms, nil), way("c", "y", 0, nil)}, []string{"b 1.001s", "a 5s"}},
		"each waits for its own turn":     {ways{way("a", "x", 9*s, errSilent), way("b", "y", 9*s, errSilent), way("c", "z", 0, nil)}, []string{"c 2s", "a 9s", "b 10s"}},
		"a refusal skips only its server": {ways{way("a", "x", ms, errRefused), way("b", "x", 0, nil), way("c", "y", ms, nil)}, []string{"a 1ms", "c 2ms"}},
		"a late refusal ends a rival":     {ways{way("a", "x", 2*s, errRefused), way("b", "x", 5*s, nil)}, []string{"a 2s"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			race := fallback.Start(t.Context(), func(conn string) { t.Error(name, "discarded", conn) }, c.ways...)
			defer race.End()
			var got []string
			for outcome, ok := race.Next(); ok; outcome, ok = race.Next() {
				got = append(got, outcome.Conn+" "+time.Since(began).String())
			}
			assert.Equal(t, c.want, got, name)
		})
	}
}

func TestEndingARaceDiscardsWhatOpensTooLate(t *testing.T) {
	stubborn := fallback.Candidate[string]{Dial: func(ctx context.Context) (string, error) {
		<-ctx.Done()
		return "late", nil
	}}
	var discarded []string
	race := fallback.Start(t.Context(), func(conn string) { discarded = append(discarded, conn) }, stubborn)
	stop := make(chan struct{})
	close(stop)
	_, ok := race.NextUnless(stop)
	assert.False(t, ok)
	race.End()
	assert.Equal(t, []string{"late"}, discarded)
}
