package environment_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) {
	testenv.Main(m, testenv.Role{Name: "program", Main: program}, testenv.Role{Name: "roamer", Main: roamer})
}

// program echoes a message to itself at each of its arguments, and prints how each step went.
func program() {
	l, err := loop.New(loop.Config{Logger: zap.NewExample()})
	fmt.Println("loop.New:", outcome(err))
	if err != nil {
		return
	}
	defer l.Close()
	fmt.Println("provider:", l.Provider().Name())
	for _, host := range os.Args[1:] {
		listenErr, dialErr := echoAt(l, netip.MustParseAddr(host))
		fmt.Println("Listen:", outcome(listenErr))
		fmt.Println("Dial:", outcome(dialErr))
	}
}

// outcome is an error's text, and what it matches in brackets.
func outcome(err error) string {
	if err == nil {
		return "ok"
	}
	text := fmt.Sprintf("%q", err)
	for name, kind := range map[string]error{
		"ENODEV": syscall.ENODEV, "ENETDOWN": syscall.ENETDOWN, "timeout": os.ErrDeadlineExceeded, "no listener": cmevents.ErrNoListener,
	} {
		if errors.Is(err, kind) {
			text += " [" + name + "]"
		}
	}
	return text
}

// echoAt dials even if it could not listen, so that both calls' errors are seen.
func echoAt(l *loop.Loop, host netip.Addr) (listenErr, dialErr error) {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Timeout()/4)
	defer cancel()
	target := netip.AddrPortFrom(host, 7471)
	ln, listenErr := qpactor.Listen(l, netip.AddrPortFrom(host, 0).String(), qpactor.Config{}, qpactor.Handler{
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) { _ = c.Send(m.Data) },
	})
	if listenErr == nil {
		defer ln.Close()
		target = ln.Addr()
	}
	reply := make(chan string, 1)
	c, err := qpactor.Dial(ctx, l, target.String(), qpactor.Config{}, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) { reply <- string(m.Data) },
	})
	if err != nil {
		return listenErr, err
	}
	defer c.Close()
	if err := c.Send([]byte("hello")); err != nil {
		return listenErr, err
	}
	select {
	case got := <-reply:
		if got != "hello" {
			return listenErr, fmt.Errorf("the echo is %q", got)
		}
		return listenErr, nil
	case <-ctx.Done():
		return listenErr, fmt.Errorf("no echo: %w", os.ErrDeadlineExceeded)
	}
}

// assertExplains also checks that the failure did not come from waiting.
func assertExplains(t *testing.T, outcome string, parts ...string) {
	t.Helper()
	t.Log(outcome)
	assert.NotContains(t, outcome, "[timeout]")
	for _, part := range parts {
		assert.Contains(t, outcome, part)
	}
}

func TestWithNoDeviceAProgramRunsOnTheEmbeddedProviderAndWarns(t *testing.T) {
	child := testenv.StartUnder(t, testenv.WithoutDevices(t), "program", "127.0.0.1")
	assert.Contains(t, child.WaitFor(`"level":"warn"`), "no RDMA device")
	assert.Equal(t, "soft", child.WaitFor("provider:"))
	assert.Equal(t, "ok", child.WaitFor("Listen:"))
	assert.Equal(t, "ok", child.WaitFor("Dial:"))
	assert.Zero(t, child.Wait())
}

func TestWithNoDeviceTheKernelProviderSaysHowToAddOne(t *testing.T) {
	child := testenv.StartUnder(t, append(testenv.WithoutDevices(t), "env", "RDMALOOP_PROVIDER=rdmacore"), "program")
	for _, library := range verbs.Installed().Libraries {
		if library.Err != nil {
			assertExplains(t, child.WaitFor("loop.New:"), library.Err.Error())
			return
		}
	}
	assertExplains(t, child.WaitFor("loop.New:"), "[ENODEV]", "no RDMA device", "rdma link add", "RDMALOOP_PROVIDER=soft")
}

func TestHiddenDeviceFilesAreAnErrorAndNoReasonToFallBack(t *testing.T) {
	child := testenv.StartUnder(t, testenv.After(t, "mount -t tmpfs none /dev/infiniband"), "program")
	assertExplains(t, child.WaitFor("loop.New:"), "[ENODEV]", testenv.Device(t).String(), "is missing", "--device /dev/infiniband")
}

func TestLoopbackWorksOrNamesTheAddressesThatDo(t *testing.T) {
	listenErr, dialErr := echoAt(leakCheckedLoop(t), netip.MustParseAddr("127.0.0.1"))
	for _, err := range []error{listenErr, dialErr} {
		if testenv.Device(t).Info().Capabilities.Has(verbs.CapLoopbackAddress) {
			assert.NoError(t, err)
			continue
		}
		assert.ErrorIs(t, err, syscall.EADDRNOTAVAIL)
		assertExplains(t, outcome(err), "loopback", testenv.Host().String())
	}
}

func TestAHostReachesItselfAtItsDevicesOwnAddress(t *testing.T) {
	l := leakCheckedLoop(t)
	assert.NoError(t, errors.Join(echoAt(l, testenv.Host())))
	testenv.RequireIPv6(t)
	assert.NoError(t, errors.Join(echoAt(l, testenv.Host6())))
}

func TestAPortThatIsDownIsNamedAndTheOthersCarryOn(t *testing.T) {
	device, _, addr := testenv.AddDownDevice(t)
	child := testenv.Start(t, "program", addr.String(), testenv.Host().String())
	explanation := []string{"[ENETDOWN]", device + " is down", "link up", testenv.Host().String()}
	// As with TCP, a listener may be started before its link is up.
	if listen := child.WaitFor("Listen:"); listen != "ok" {
		assertExplains(t, listen, explanation...)
	}
	assertExplains(t, child.WaitFor("Dial:"), explanation...)
	assert.Equal(t, "ok", child.WaitFor("Listen:"))
	assert.Equal(t, "ok", child.WaitFor("Dial:"))
	assert.Zero(t, child.Wait())
}

func TestDatagramsWorkOrAreSaidToBeUnsupported(t *testing.T) {
	l := leakCheckedLoop(t)
	channel, err := cmevents.NewChannel(testenv.Provider(t))
	require.NoError(t, err)
	defer channel.Close()
	own := netip.AddrPortFrom(testenv.Host(), 0)
	check := func(err error) {
		t.Helper()
		if testenv.Device(t).Info().Capabilities.Has(verbs.CapUD) {
			assert.NoError(t, err)
		} else {
			assert.ErrorIs(t, err, errors.ErrUnsupported)
			assertExplains(t, outcome(err), "datagram", "iWARP")
		}
	}
	_, err = qpactor.OpenEndpoint(l, qpactor.EndpointConfig{LocalAddr: own.Addr()}, qpactor.EndpointHandler{})
	check(err)
	_, err = qpactor.ListenEndpoints(l, own.String(), qpactor.EndpointConfig{}, qpactor.EndpointHandler{})
	check(err)
	for _, use := range []func(*cmevents.ID) error{
		func(id *cmevents.ID) error { return id.Bind(own) },
		func(id *cmevents.ID) error { return id.ResolveAddr(netip.AddrPort{}, own, 0) },
	} {
		id, err := channel.NewID(cmevents.SpaceUDP)
		require.NoError(t, err)
		check(use(id))
		assert.NoError(t, id.Close())
	}
}

func leakCheckedLoop(t *testing.T) *loop.Loop {
	testenv.CheckLeaks(t)
	return rig.NewTidyLoop(t, loop.Config{})
}
