//go:build linux

package cm_test

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

// resolving returns an end with a new id, and a func that resolves that id's address.
func resolving(t *testing.T) (e *softtest.End, quick provider.QuickID, resolveAddr func()) {
	e = softtest.NewEnd(t, softtest.NewDevice(t))
	to := e.Listen(provider.SpaceTCP, "127.0.0.1:0")
	e.ID = softtest.Own(e.Events.NewID(provider.SpaceTCP))(t)
	return e, e.ID.(provider.QuickID), func() { require.NoError(t, e.ID.ResolveAddr(netip.AddrPort{}, to, time.Second)) }
}

func TestOnlyTheFirstEventIsCaught(t *testing.T) {
	e, quick, resolveAddr := resolving(t)
	quick.CatchEvent()
	resolveAddr()
	require.NoError(t, e.ID.ResolveRoute(time.Second))
	assert.Equal(t, provider.EventAddrResolved, quick.CaughtEvent().Type)
	assert.Nil(t, quick.CaughtEvent())
	e.Event(provider.EventRouteResolved)
	e.NoEvent()
}

func TestACaughtEventOvertakesNone(t *testing.T) {
	e, quick, resolveAddr := resolving(t)
	resolveAddr()
	quick.CatchEvent()
	require.NoError(t, e.ID.ResolveRoute(time.Second))
	assert.Nil(t, quick.CaughtEvent())
	e.Event(provider.EventAddrResolved)
	e.Event(provider.EventRouteResolved)
}

func TestAnEventAfterTheCatchComesOnTheChannel(t *testing.T) {
	e, quick, resolveAddr := resolving(t)
	quick.CatchEvent()
	assert.Nil(t, quick.CaughtEvent())
	resolveAddr()
	e.Event(provider.EventAddrResolved)
}
