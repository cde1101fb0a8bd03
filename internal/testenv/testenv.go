// Package testenv lets one test suite run on every provider.
//
// In a plain go test it chooses the embedded provider, on 127.0.0.1. In the guest, which is the
// emulated machine of scripts/rdma-guest, it chooses the kernel's stack on the guest's address.
// There a missing device fails the test rather than skipping it.
//
// A package's TestMain calls [Main], which also checks for leaks. This file has the provider, the
// device and the addresses to use. The others have child processes ([Start]), a network that slows
// down or falls silent ([Relay]), a name server ([DNS]) and a starved CPU ([Load]). Package rig
// builds loops and connections on top of these.
package testenv

import (
	"context"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const guestVariable = "RDMA_GUEST_ADDR"

// InGuest reports whether the test runs on the kernel's stack, under emulation.
func InGuest() bool { return os.Getenv(guestVariable) != "" }

// Scale returns the count or size for where the test runs. The guest is some twenty times slower.
func Scale(native, guest int) int {
	if InGuest() {
		return guest
	}
	return native
}

// Forms returns the variants to try, for a test whose variants do not depend on the device. That is
// all of them, but in the guest only the first, unless RDMALOOP_TEST_EVERY_FORM is set.
func Forms[T any](all ...T) []T {
	if InGuest() && os.Getenv("RDMALOOP_TEST_EVERY_FORM") == "" {
		return all[:1]
	}
	return all
}

// Timeout is longer than any one step of a working test takes, even on a loaded machine.
func Timeout() time.Duration { return time.Duration(Scale(30, 60)) * time.Second }

// Context returns a context that ends after [Timeout], or with the test.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Timeout())
	t.Cleanup(cancel)
	return ctx
}

// ProviderName is the provider under test. [Main] makes [verbs.Auto] mean it.
func ProviderName() verbs.ProviderName {
	if InGuest() {
		return verbs.RDMACore
	}
	return verbs.Soft
}

// Provider opens the provider under test.
func Provider(t testing.TB) *verbs.Provider {
	t.Helper()
	p, err := verbs.Open(ProviderName())
	require.NoError(t, err)
	return p
}

// Device returns the device that has the address [Host].
func Device(t testing.TB) *verbs.Device {
	t.Helper()
	devices, err := Provider(t).Devices()
	require.NoError(t, err)
	for _, device := range devices {
		if port, err := device.Port(1); err == nil && slices.Contains(port.Addrs, Host()) {
			return device
		}
	}
	require.FailNow(t, "no RDMA device", "none of %v has the address %s", devices, Host())
	return nil
}

// described caches the description of [Device], because finding the device takes several
// milliseconds in the guest.
var described atomic.Pointer[verbs.DeviceInfo]

// Require skips the test unless [Device] has all the capabilities.
func Require(t testing.TB, capabilities verbs.Capabilities) {
	t.Helper()
	if described.Load() == nil {
		described.Store(new(Device(t).Info()))
	}
	info := described.Load()
	if lacking := capabilities &^ info.Capabilities; lacking != 0 {
		t.Skipf("%s lacks %s", info.Name, lacking)
	}
}

// Host is the IPv4 address to listen on and to dial.
func Host() netip.Addr {
	if InGuest() {
		return netip.MustParseAddr(os.Getenv(guestVariable))
	}
	return netip.AddrFrom4([4]byte{127, 0, 0, 1})
}

// Host6 is the IPv6 address of the same device. See [RequireIPv6].
func Host6() netip.Addr {
	if InGuest() {
		// The guest with the address 192.0.2.N also has fd00::N.
		return netip.AddrFrom16([16]byte{0: 0xfd, 15: Host().As4()[3]})
	}
	return netip.IPv6Loopback()
}

// RequireIPv6 skips the test on a machine whose loopback has no IPv6. It never skips in the guest.
func RequireIPv6(t testing.TB) {
	t.Helper()
	if InGuest() {
		return
	}
	probe, err := net.ListenTCP("tcp6", net.TCPAddrFromAddrPort(netip.AddrPortFrom(Host6(), 0)))
	if err != nil {
		t.Skipf("this machine has no IPv6: %v", err)
	}
	require.NoError(t, probe.Close())
}

// ListenAddr is [Host] with port 0, as "host:port".
func ListenAddr() string { return netip.AddrPortFrom(Host(), 0).String() }

// SilentAddr returns an address where a dial gets no answer until the test ends.
func SilentAddr(t testing.TB) netip.AddrPort {
	t.Helper()
	if InGuest() {
		// This address is on the guest's own link, and no guest has it.
		return netip.MustParseAddrPort("192.0.2.99:7471")
	}
	listener, err := net.ListenTCP("tcp4", net.TCPAddrFromAddrPort(netip.AddrPortFrom(Host(), 0)))
	require.NoError(t, err)
	var accepting sync.WaitGroup
	accepting.Go(func() {
		var held []net.Conn
		for {
			conn, err := listener.Accept()
			if err != nil {
				break
			}
			held = append(held, conn)
		}
		for _, conn := range held {
			_ = conn.Close()
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		accepting.Wait()
	})
	return netip.MustParseAddrPort(listener.Addr().String())
}

// ClosedAddr returns an address of [Host] where no RC listener is. The port
// stays reserved until the test ends, so nobody else can start to listen on it.
func ClosedAddr(t testing.TB) netip.AddrPort {
	t.Helper()
	channel, err := cmevents.NewChannel(Provider(t))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, channel.Close()) })
	id, err := channel.NewID(cmevents.SpaceTCP)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, id.Close()) })
	require.NoError(t, id.Bind(netip.AddrPortFrom(Host(), 0)))
	return id.LocalAddr()
}
