package verbs_test

import (
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/rdmacore"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestTheProgramOutranksTheEnvironment(t *testing.T) {
	t.Setenv("RDMALOOP_PROVIDER", "sfot")
	_, err := verbs.Open(verbs.Auto)
	assert.ErrorContains(t, err, `"sfot", chosen because RDMALOOP_PROVIDER names it: no such provider; use auto, rdmacore or soft`)

	p, err := verbs.Open(verbs.Soft)
	require.NoError(t, err)
	assert.Equal(t, verbs.Soft, p.Name())
	assert.False(t, p.Fallback())
}

func TestAutoTakesSoftOnlyWithoutADeviceOrInPlaceOfSIW(t *testing.T) {
	t.Setenv("RDMALOOP_PROVIDER", "auto")
	p, err := verbs.Open("auto")
	present := rdmacore.KernelDevices()
	switch {
	case len(present) == 0:
		require.NoError(t, err)
		assert.Equal(t, verbs.Soft, p.Name())
		assert.True(t, p.Fallback())
		assert.Contains(t, p.Reason(), "no RDMA device")
	case testenv.InGuest() && testenv.Device(t).Info().Driver == provider.DriverSIW:
		require.NoError(t, err)
		assert.Equal(t, verbs.Soft, p.Name())
		assert.True(t, p.Fallback())
		assert.Contains(t, p.Reason(), "software iWARP ("+present[0]+"), whose driver a peer can crash")
	case err != nil:
		assert.ErrorContains(t, err, present[0])
	default:
		assert.Equal(t, verbs.RDMACore, p.Name())
		assert.False(t, p.Fallback())
		assert.Contains(t, p.Reason(), present[0])
	}
}

func TestARegisteredProviderOpensByName(t *testing.T) {
	stack, err := soft.Open()
	require.NoError(t, err)
	defer provider.Register("fabric", stack)()
	p, err := verbs.Open("fabric")
	require.NoError(t, err)
	assert.EqualValues(t, "fabric", p.Name())
}

// CQ.Poll casts one to the other.
func TestCompletionHasTheProvidersLayout(t *testing.T) {
	public, inner := reflect.TypeFor[verbs.Completion](), reflect.TypeFor[provider.Completion]()
	require.Equal(t, inner.Size(), public.Size())
	require.Equal(t, inner.NumField(), public.NumField())
	for i := range public.NumField() {
		got, want := public.Field(i), inner.Field(i)
		assert.Equal(t, []any{want.Name, want.Offset, want.Type.Kind()}, []any{got.Name, got.Offset, got.Type.Kind()})
	}
}
