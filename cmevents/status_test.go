package cmevents_test

import (
	"errors"
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// The script types play events and states that no device here produces on demand.
type (
	script struct {
		provider.EventChannel
		id    *scriptID
		event provider.Event
	}
	scriptID struct {
		provider.ID
		device *scriptDevice
	}
	scriptDevice struct {
		provider.Device
		driver string
	}
)

var (
	peer   = netip.MustParseAddrPort("192.0.2.9:7471")
	downIP = netip.MustParseAddr("192.0.2.1")
)

func (s *script) Devices() ([]provider.Device, error)             { return []provider.Device{s.id.device}, nil }
func (s *script) NewEventChannel() (provider.EventChannel, error) { return s, nil }
func (s *script) NewID(provider.PortSpace) (provider.ID, error)   { return s.id, nil }
func (s *script) Next() (provider.Event, bool, error)             { return s.event, true, nil }
func (i *scriptID) Route() provider.Route                         { return provider.Route{Device: i.device, Remote: peer} }
func (i *scriptID) Bind(netip.AddrPort) error                     { return syscall.ENODEV }
func (i *scriptID) Close() error                                  { return nil }

func (d *scriptDevice) Info() provider.DeviceInfo {
	return provider.DeviceInfo{Name: "nic0", Ports: 1, Driver: d.driver}
}

func (d *scriptDevice) Port(uint8) (provider.PortInfo, error) {
	return provider.PortInfo{State: provider.PortDown, Addrs: []netip.Addr{downIP}}, nil
}

func play(t *testing.T, driver string, raw provider.Event) cmevents.Event {
	s := &script{id: &scriptID{device: &scriptDevice{driver: driver}}, event: raw}
	s.event.ID = s.id
	defer provider.Register("script", s)()
	channel := must(cmevents.NewChannel(must(verbs.Open("script"))))
	id := must(channel.NewID(cmevents.SpaceTCP))
	defer id.Close()
	event, ok, err := channel.Next()
	require.NoError(t, err)
	require.True(t, ok)
	require.Same(t, id, event.ID)
	return event
}

func TestEachFailureIsToldApart(t *testing.T) {
	const siw, nic = provider.DriverSIW, provider.DriverCXGB4
	var (
		noListener = []error{cmevents.ErrNoListener}
		rejected   = []error{cmevents.ErrRejected}
		timedOut   = []error{cmevents.ErrUnreachable, os.ErrDeadlineExceeded}
		all        = append([]error{
			cmevents.ErrNoListener, cmevents.ErrRejected, cmevents.ErrAddrNotResolved, cmevents.ErrRouteNotResolved, cmevents.ErrDeviceRemoved,
		}, timedOut...)
	)
	minus := func(errno syscall.Errno) int32 { return -int32(errno) }
	for name, c := range map[string]struct {
		driver string
		event  provider.EventType
		status int32
		kinds  []error
		words  string
	}{
		"IB closed port":        {nic, provider.EventRejected, 8, noListener, "connect to 192.0.2.9:7471: nobody listens"},
		"IB refusal":            {nic, provider.EventRejected, 28, rejected, "peer's application"},
		"IB stale":              {nic, provider.EventRejected, 10, rejected, "try again"},
		"IB unknown reason":     {nic, provider.EventRejected, 33, rejected, "reason 33"},
		"siw refusal":           {siw, provider.EventRejected, minus(syscall.ECONNRESET), rejected, "peer's application"},
		"iWARP NIC refusal":     {nic, provider.EventRejected, minus(syscall.ECONNREFUSED), rejected, "peer's application"},
		"iWARP NIC closed port": {nic, provider.EventRejected, minus(syscall.ECONNRESET), noListener, "nobody listens"},
		"UD closed port":        {nic, provider.EventUnreachable, 1, noListener, "nobody listens"},
		"UD refusal":            {nic, provider.EventUnreachable, 2, rejected, "peer's application"},
		"silence":               {nic, provider.EventUnreachable, minus(syscall.ETIMEDOUT), timedOut, "no answer on nic0"},
		"no host":               {nic, provider.EventConnectError, minus(syscall.EHOSTUNREACH), timedOut[:1], "is the peer up"},
		"not iWARP":             {siw, provider.EventConnectError, minus(syscall.EINVAL), nil, "same transport"},
		"server sends at once":  {siw, provider.EventConnectError, minus(syscall.EINVAL), nil, "dial again"},
		"unanswered disconnect": {nic, provider.EventDisconnected, minus(syscall.ETIMEDOUT), timedOut, "disconnect from"},
		"no neighbour":          {nic, provider.EventAddrError, minus(syscall.ETIMEDOUT), append(timedOut, cmevents.ErrAddrNotResolved), "on this subnet"},
		"no device on route":    {nic, provider.EventAddrError, minus(syscall.ENODEV), []error{cmevents.ErrAddrNotResolved}, "rdma link"},
		"no path":               {nic, provider.EventRouteError, minus(syscall.EINVAL), []error{cmevents.ErrRouteNotResolved}, "subnet manager"},
		"removal":               {nic, provider.EventDeviceRemoval, 0, []error{cmevents.ErrDeviceRemoved}, "removed"},
		"group lost":            {nic, provider.EventMulticastError, 0, nil, "join it again"},
	} {
		t.Run(name, func(t *testing.T) {
			event := play(t, c.driver, provider.Event{Type: c.event, Status: c.status})
			require.ErrorContains(t, event.Err, c.words)
			var failure *cmevents.Error
			require.ErrorAs(t, event.Err, &failure)
			assert.Equal(t, []any{event.Type, c.status}, []any{failure.Event, failure.Status})
			var matched []error
			for _, kind := range all {
				if errors.Is(event.Err, kind) {
					matched = append(matched, kind)
				}
			}
			assert.ElementsMatch(t, c.kinds, matched)
			if c.status < 0 {
				assert.ErrorIs(t, event.Err, syscall.Errno(-c.status))
			}
		})
	}
}

func TestAProvidersOwnCauseIsKept(t *testing.T) {
	cause := errors.New("that is an HTTP server")
	for _, kind := range []provider.EventType{provider.EventConnectError, provider.EventRejected, provider.EventAddrError} {
		err := play(t, "", provider.Event{Type: kind, Status: -int32(syscall.EINVAL), Cause: cause}).Err
		assert.ErrorIs(t, err, cause)
		assert.ErrorContains(t, err, cause.Error())
	}
}

func TestAdviceAndUnknownEventsAreNoFailures(t *testing.T) {
	for kind, name := range map[provider.EventType]string{
		provider.EventAddrChange: "address change", provider.EventTimewaitExit: "timewait exit", 18: "EventType(18)",
	} {
		event := play(t, "", provider.Event{Type: kind})
		assert.NoError(t, event.Err)
		assert.Equal(t, name, event.Type.String())
	}
}

func TestBindingToAPortThatIsDown(t *testing.T) {
	err := play(t, "", provider.Event{}).ID.Bind(netip.AddrPortFrom(downIP, 7471))
	assert.ErrorIs(t, err, syscall.ENETDOWN)
	assert.ErrorContains(t, err, "port 1 of nic0 is down")
}

func TestResolve(t *testing.T) {
	for address, want := range map[string]string{
		"192.0.2.1:7471": "192.0.2.1:7471", "[::ffff:192.0.2.1]:1": "192.0.2.1:1", "[fe80::1%eth0]:2": "[fe80::1%eth0]:2",
		":http": "0.0.0.0:80", "localhost:0": "127.0.0.1:0",
	} {
		got, err := cmevents.Resolve(testenv.Context(t), address)
		require.NoError(t, err)
		assert.Equal(t, want, got.String())
	}
	for _, address := range []string{"", "192.0.2.1", "::1:80", ":65536", ":no-such-service"} {
		_, err := cmevents.Resolve(testenv.Context(t), address)
		assert.ErrorContains(t, err, `resolve "`+address+`"`)
	}
}
