package verbs_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// Values cross to the provider by conversion. Each run of constants is checked
// at its end, where an insertion on one side would show.
func TestConstantsAreTheProvidersAndHaveTheirNames(t *testing.T) {
	for _, c := range []struct {
		public fmt.Stringer
		inner  any
		name   string
	}{
		{verbs.TransportIWARP, provider.TransportIWARP, "iWARP"},
		{verbs.CapPinsMemory, provider.CapPinsMemory, "PinsMemory"},
		{verbs.CapSendInvalidate, provider.CapSendInvalidate, "SendInvalidate"},
		{verbs.PortActiveDefer, provider.PortActiveDefer, "active (deferred)"},
		{verbs.LinkEthernet, provider.LinkEthernet, "Ethernet"},
		{verbs.GIDRoCEv2, provider.GIDRoCEv2, "RoCEv2"},
		{verbs.AsyncWQFatal, provider.AsyncWQFatal, "work queue fatal error"},
		{verbs.AccessRemoteAtomic, provider.AccessRemoteAtomic, "RemoteAtomic"},
		{verbs.AccessRelaxedOrdering, provider.AccessRelaxedOrdering, "RelaxedOrdering"},
		{verbs.RC, provider.RC, "RC"},
		{verbs.UD, provider.UD, "UD"},
		{verbs.StateError, provider.StateError, "ERROR"},
		{verbs.AttrInitiatorDepth, provider.AttrInitiatorDepth, "InitiatorDepth"},
		{verbs.AttrResponderResources, provider.AttrResponderResources, "ResponderResources"},
		{verbs.AttrDestQP, provider.AttrDestQP, "DestQP"},
		{verbs.SendSolicited, provider.SendSolicited, "Solicited"},
		{verbs.StatusGeneral, provider.StatusGeneral, "general error"},
		{verbs.StatusRefusedByHost, provider.StatusRefusedByHost, "refused by the host"},
		{verbs.CompletedFetchAdd, provider.CompletedFetchAdd, "fetch-add"},
		{verbs.CompletedWriteImmediate, provider.CompletedWriteImmediate, "RECV of WRITE with immediate"},
		{verbs.WithImmediate, provider.WithImmediate, "Immediate"},
	} {
		assert.Equal(t, fmt.Sprintf("%d", c.inner), fmt.Sprintf("%d", c.public), c.name)
		assert.Equal(t, c.name, c.public.String())
	}
}

func TestUnknownValuesHaveNames(t *testing.T) {
	assert.Equal(t, "Status(99) QPType(3) Opcode(70) none LocalWrite|0x100",
		fmt.Sprint(verbs.Status(99), verbs.QPType(3), verbs.Opcode(70), verbs.Access(0), verbs.Access(0x101)))
}
