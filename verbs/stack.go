package verbs

import "github.com/rdmaloop/rdmaloop/internal/provider"

// stack is the internal object that a [Provider] carries (see package handle). Package cmevents
// gets the provider's own objects from the connection manager, and uses these methods to turn them
// into this package's types.
type stack struct{ provider.Provider }

func (stack) PublicDevice(d provider.Device) *Device { return deviceFor(d) }
func (stack) PublicQPAttr(a provider.QPAttr) QPAttr  { return publicQPAttr(a) }
func (stack) PublicAHAttr(a provider.AHAttr) AHAttr  { return publicAHAttr(a) }

func (stack) PublicQP(pd *PD, config QPConfig, create createQP) (*QP, error) {
	return pd.newQP(config, create)
}
