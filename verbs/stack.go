package verbs

import "github.com/rdmaloop/rdmaloop/internal/provider"

// stack is what a [Provider]'s handle holds. The connection manager meets the
// provider's own objects, and package cmevents makes them public with these methods.
type stack struct{ provider.Provider }

func (stack) PublicDevice(d provider.Device) *Device { return deviceFor(d) }
func (stack) PublicQPAttr(a provider.QPAttr) QPAttr  { return publicQPAttr(a) }
func (stack) PublicAHAttr(a provider.AHAttr) AHAttr  { return publicAHAttr(a) }

func (stack) PublicQP(pd *PD, config QPConfig, create createQP) (*QP, error) {
	return pd.newQP(config, create)
}
