package testenv

import (
	"fmt"
	"os"
	"testing"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// CarrierVariable is the environment variable that says when the embedded provider shares memory.
const CarrierVariable = "RDMALOOP_SOFT_SHM"

// carrierSettings are the values of CarrierVariable that leave a connection only one carrier.
func carrierSettings() []string {
	if InGuest() {
		return []string{"0"} // The kernel's stack ignores it.
	}
	return []string{"0", "always"}
}

// Carrier returns what carries a busy connection between two ends on [Host], as the environment is
// now. Under [EachCarrier] and [MainOnEachCarrier] the connection need not be busy, but it takes a
// moment to reach shared memory.
func Carrier() verbs.Carrier {
	switch {
	case InGuest():
		return verbs.CarrierDevice
	case os.Getenv(CarrierVariable) == "0":
		return verbs.CarrierTCPOff
	default:
		return verbs.CarrierSharedMemory
	}
}

// EachCarrier runs test with connections on TCP, and again with them on shared memory. In the guest
// it runs test once. Tests that call it cannot be parallel.
func EachCarrier(t *testing.T, test func(t *testing.T)) {
	for _, setting := range carrierSettings() {
		t.Run("shm "+setting, func(t *testing.T) {
			t.Setenv(CarrierVariable, setting)
			test(t)
		})
	}
}

// MainOnEachCarrier is [Main] for a package whose tests all run as if under [EachCarrier].
func MainOnEachCarrier(m *testing.M, roles ...Role) {
	runMain(roles, func() (status int) {
		for _, setting := range carrierSettings() {
			setenv(CarrierVariable, setting)
			status = m.Run()
			if status != 0 {
				fmt.Printf("these failures were with %s=%s\n", CarrierVariable, setting)
				break
			}
		}
		return status
	})
}
