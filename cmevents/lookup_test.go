package cmevents_test

import (
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

func TestAddressesMeanWhatTheyDoInPackageNet(t *testing.T) {
	testenv.RequireIPv6(t)
	name := testenv.Name(t, netip.IPv6Loopback(), netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("127.0.0.2"))
	for _, c := range []struct {
		family                cmevents.Family
		address, dial, listen string
	}{
		{cmevents.AnyFamily, ":1", "[0.0.0.0:1]", "[::]:1"},
		{cmevents.IPv4, ":1", "[0.0.0.0:1]", "0.0.0.0:1"},
		{cmevents.IPv6, ":1", "[[::]:1]", "[::]:1"},
		{cmevents.AnyFamily, "0.0.0.0:1", "[0.0.0.0:1]", "0.0.0.0:1"},
		{cmevents.AnyFamily, "[::]:1", "[[::]:1 0.0.0.0:1]", "[::]:1"},
		{cmevents.IPv4, "[::]:1", "[0.0.0.0:1]", "0.0.0.0:1"},
		{cmevents.IPv4, "[::ffff:127.0.0.1]:domain", "[127.0.0.1:53]", "127.0.0.1:53"},
		{cmevents.IPv6, "[fe80::1%eth0]:1", "[[fe80::1%eth0]:1]", "[fe80::1%eth0]:1"},
		{cmevents.AnyFamily, name + ":1", "[127.0.0.1:1 [::1]:1 127.0.0.2:1]", "127.0.0.1:1"},
		{cmevents.IPv4, name + ":1", "[127.0.0.1:1 127.0.0.2:1]", "127.0.0.1:1"},
		{cmevents.IPv6, name + ":1", "[[::1]:1]", "[::1]:1"},
	} {
		assert.Equal(t, c.dial, fmt.Sprint(must(cmevents.ResolveAll(t.Context(), c.family, c.address))), "%s %s", c.family, c.address)
		assert.Equal(t, c.listen, must(cmevents.ResolveLocal(t.Context(), c.family, c.address)).String(), "%s %s", c.family, c.address)
	}
}

func TestAnAddressOfTheWrongFamilyIsRefused(t *testing.T) {
	for family, address := range map[cmevents.Family]string{cmevents.IPv4: "[::1]:1", cmevents.IPv6: "127.0.0.1:1"} {
		_, err := cmevents.ResolveAll(t.Context(), family, address)
		var wrong *net.AddrError
		require.ErrorAs(t, err, &wrong)
		assert.ErrorContains(t, err, "no "+family.String()+" address")
	}
	_, err := cmevents.ResolveLocal(t.Context(), 9, ":1")
	assert.ErrorIs(t, err, syscall.EINVAL)
}

func TestARejectionWithoutAReasonMayBeTheKernels(t *testing.T) {
	for first, unexplained := range map[byte]bool{0: true, 1: false} {
		padded := make([]byte, 148)
		padded[0] = first
		err := play(t, "", provider.Event{Type: provider.EventRejected, Status: 28, Conn: provider.ConnParam{PrivateData: padded}}).Err
		var rejection *cmevents.RejectError
		require.ErrorAs(t, err, &rejection)
		assert.Equal(t, unexplained, rejection.Unexplained())
		assert.Equal(t, unexplained, strings.Contains(err.Error(), "bound to another of its addresses"))
	}
}
