// Package bridge is what package verbs lends to package cmevents and to no user.
package bridge

import "github.com/rdmaloop/rdmaloop/internal/provider"

// CreateQP makes a provider's QP.
type CreateQP func(provider.PD, provider.QPConfig) (provider.QP, error)

// Verbs is the handle of a verbs.Provider. Its parameters are the types of
// those names in package verbs, which imports this one.
type Verbs[Device, PD, QP, QPConfig, QPAttr, AHAttr any] struct {
	Provider provider.Provider
	// Device returns the one public value for a device. It is fast.
	Device func(provider.Device) Device
	// NewQP validates the config, calls create and wraps the result.
	NewQP  func(PD, QPConfig, CreateQP) (QP, error)
	QPAttr func(provider.QPAttr) QPAttr
	AHAttr func(provider.AHAttr) AHAttr
}
