package admission_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/qpactor/internal/admission"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// fill admits newcomers until one is refused.
func fill(l *admission.Ledger, n admission.Share) (admitted int, refusal error) {
	for refusal = l.Admit(n); refusal == nil; refusal = l.Admit(n) {
		admitted++
	}
	return admitted, refusal
}

func TestEachDeviceKeepsAnEighthOfItsQPs(t *testing.T) {
	l := admission.NewLedger(1 << 40)
	for range 2 {
		n := admission.Share{Device: new(verbs.Device), MaxQP: 64}
		admitted, refusal := fill(l, n)
		assert.Equal(t, 56, admitted)
		assert.ErrorContains(t, refusal, "QPs")
		l.Leave(n)
		assert.NoError(t, l.Admit(n))
	}
}

func TestAllDevicesTogetherTakeHalfOfTheMemory(t *testing.T) {
	l, n := admission.NewLedger(64<<20), admission.Share{Device: new(verbs.Device), MaxQP: 1 << 20, ReceiveBytes: 1008 << 10}
	admitted, refusal := fill(l, n)
	assert.Equal(t, 32, admitted)
	assert.ErrorContains(t, refusal, "half of its 64 MiB")
	other := admission.Share{Device: new(verbs.Device), MaxQP: 1 << 20}
	require.Error(t, l.Admit(other))
	l.Leave(n)
	assert.NoError(t, l.Admit(other))
}

func TestOneConnectionFitsHoweverLarge(t *testing.T) {
	admitted, _ := fill(admission.NewLedger(1<<20), admission.Share{MaxQP: 8, ReceiveBytes: 1 << 30})
	assert.Equal(t, 1, admitted)
}

func TestAQuarterOfTheDescriptorsIsLeftUpToACap(t *testing.T) {
	for limit, firstRefused := range map[int]int{64: 48, 1024: 768, 1 << 20: 1<<20 - 2048} {
		assert.NoError(t, admission.CheckDescriptors(firstRefused-1, limit))
		assert.ErrorContains(t, admission.CheckDescriptors(firstRefused, limit), "ulimit -n")
	}
}
