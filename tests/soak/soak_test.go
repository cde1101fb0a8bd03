package main

import (
	"context"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// smoke runs a short soak, and returns its report.
func smoke(t *testing.T) string {
	var out strings.Builder
	err := run(options{cycles: 200, messages: 20_000, churners: 4, streams: 1, seed: 1}, &out)
	require.NoError(t, err, out.String())
	assert.Regexp(t, `[1-9]\d* broken by a QP error`, out.String())
	t.Log("\n" + out.String())
	return out.String()
}

func TestSmoke(t *testing.T) {
	t.Setenv(testenv.CarrierVariable, "")
	smoke(t)
}

func TestSmokeOnEachCarrier(t *testing.T) {
	if testenv.InGuest() {
		t.Skip("the soak uses the embedded provider, which the host tests")
	}
	testenv.EachCarrier(t, func(t *testing.T) {
		shared := "0"
		if testenv.Carrier() == verbs.CarrierSharedMemory {
			// A short connection may end before it has moved.
			shared = `[1-9]\d+`
		}
		assert.Regexp(t, " "+shared+" of these ended on shared memory", smoke(t))
	})
}

func TestWrongMessagesAreCaught(t *testing.T) {
	p := plan{seed: 5, count: 3}
	changed := append([]byte{^p.message(1)[0]}, p.message(1)[1:]...)
	for name, second := range map[string][]byte{"lost": p.message(2), "repeated": p.message(0), "changed": changed} {
		s, v := &soak{}, &conversation{plan: p}
		s.ctx, s.fail = context.WithCancelCause(t.Context())
		s.check(nil, v, p.message(0))
		require.NoError(t, s.ctx.Err())
		s.check(nil, v, second)
		assert.Error(t, s.ctx.Err(), name)
	}
}

func TestWrongEndingsAreCaught(t *testing.T) {
	closes, aborts := plan{count: 90, ending: clientCloses}, plan{count: 90, ending: serverAborts}
	assert.NoError(t, (&conversation{plan: closes, sent: 90, received: 90}).judge(nil))
	assert.Error(t, (&conversation{plan: closes, sent: 90, received: 89}).judge(nil))
	assert.Error(t, (&conversation{plan: closes, sent: 90, received: 90}).judge(qpactor.ErrReset))
	assert.NoError(t, (&conversation{plan: aborts, received: 20}).judge(qpactor.ErrReset))
	assert.Error(t, (&conversation{plan: aborts, received: 2}).judge(qpactor.ErrReset))
	assert.Error(t, (&conversation{plan: aborts, received: 45}).judge(nil))
}

func TestGrowthIsCaught(t *testing.T) {
	var level, rising []sample
	for i := range int64(fewestSamples) {
		level = append(level, sample{4000 + i%7*300})
		rising = append(rising, sample{4000 + i*40})
	}
	assert.NoError(t, checkFlat(level, io.Discard))
	assert.ErrorContains(t, checkFlat(rising, io.Discard), "heap grew")
}
