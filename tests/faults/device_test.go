package faults

import (
	"bufio"
	"fmt"
	"net/netip"
	"os/exec"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// softLink is a kernel software device. Tests that change one must not be parallel.
type softLink struct{ name, driver, netdev string }

func guestLink(t *testing.T) softLink {
	t.Helper()
	testenv.RequireGuest(t)
	// librdmacm closes what it had of a deleted device when it next lists them.
	t.Cleanup(func() { testenv.Device(t) })
	device := testenv.Device(t)
	port, err := device.Port(1)
	require.NoError(t, err)
	driver := map[verbs.Transport]string{verbs.TransportIB: "rxe", verbs.TransportIWARP: "siw"}[device.Info().Transport]
	return softLink{device.Info().Name, driver, port.Interface}
}

func run(command ...string) error {
	if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%q: %w: %s", command, err, output)
	}
	return nil
}

// remove returns when "rdma link del" has, which waits for every process to let go of the device.
// A shell adds the link again when its input ends, and so even if this process crashes.
func (k softLink) remove(t *testing.T) (restore func()) {
	t.Helper()
	shell := exec.Command("sh", "-c", `trap '' PIPE; rdma link del "$0"; echo $?; read _; rdma link add "$0" type "$1" netdev "$2"`,
		k.name, k.driver, k.netdev)
	input, err := shell.StdinPipe()
	require.NoError(t, err)
	output, err := shell.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, shell.Start())
	restore = sync.OnceFunc(func() {
		assert.NoError(t, input.Close())
		assert.NoError(t, testenv.Receive(t, inBackground(shell.Wait), "rdma link add"))
	})
	t.Cleanup(restore)

	status, began := make(chan string, 1), time.Now()
	go func() {
		line, _ := bufio.NewReader(output).ReadString('\n')
		status <- line
	}()
	require.Equal(t, "0\n", testenv.Receive(t, status, "rdma link del"))
	t.Log("rdma link del took", time.Since(began).Round(time.Millisecond))
	return restore
}

// addSecond adds another device of the same kind, on an interface of its own.
func (k softLink) addSecond(t *testing.T) (softLink, netip.Addr) {
	t.Helper()
	second, addr := softLink{k.driver + "1", k.driver, "eth1"}, netip.MustParseAddr("198.51.100.1")
	require.NoError(t, run("ip", "link", "add", second.netdev, "up", "type", "dummy"))
	t.Cleanup(func() {
		assert.NoError(t, run("rdma", "link", "del", second.name))
		assert.NoError(t, run("ip", "link", "del", second.netdev))
	})
	require.NoError(t, run("ip", "address", "add", addr.String()+"/24", "dev", second.netdev))
	require.NoError(t, run("rdma", "link", "add", second.name, "type", second.driver, "netdev", second.netdev))
	return second, addr
}

func requireNothingSpins(t *testing.T) {
	t.Helper()
	used := func() time.Duration {
		var usage syscall.Rusage
		require.NoError(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	// Whatever spins does so in every period, and a garbage collection does not.
	const period = 400 * time.Millisecond
	for range 5 {
		before := used()
		time.Sleep(period)
		if used()-before < period/20 {
			return
		}
	}
	require.FailNow(t, "the process keeps using the CPU")
}

func at(host netip.Addr, listener *qpactor.Listener) string {
	return netip.AddrPortFrom(host, listener.Addr().Port()).String()
}

func TestDeviceDeletedUnderTrafficThenAddedAgain(t *testing.T) {
	link := guestLink(t)
	s, l, raw := newLocalServer(t), rig.NewTidyLoop(t, loop.Config{}), qpactor.Config{Raw: true}
	wildcard, bound := s.listen(t, ":0", qpactor.Config{}), s.listen(t, testenv.ListenAddr(), raw)
	clients := map[string]*client{
		"idle managed": dial(t, l, at(testenv.Host(), wildcard), qpactor.Config{}),
		"busy managed": dial(t, l, at(testenv.Host(), wildcard), qpactor.Config{}),
		"idle raw":     dial(t, l, bound.Addr().String(), raw),
		"busy raw":     dial(t, l, bound.Addr().String(), raw),
	}
	for _, c := range clients {
		c.requireWorks(t)
	}
	// A buffer that the program still holds must neither keep the device nor vanish with it.
	held, err := clients["idle raw"].Memory().NewBuffer(100)
	require.NoError(t, err)
	copy(held.Bytes(), message(1, 100))
	clients["busy managed"].keepBusy(t)
	clients["busy raw"].keepBusy(t)

	restore := link.remove(t)
	for name, c := range clients {
		assert.ErrorIs(t, c.ending(t), cmevents.ErrDeviceRemoved, name)
		assert.ErrorIs(t, testenv.Receive(t, s.endings, "the server's OnClose"), cmevents.ErrDeviceRemoved)
	}
	testenv.Receive(t, bound.Done(), "the bound listener's end")
	require.ErrorIs(t, bound.Err(), cmevents.ErrDeviceRemoved)
	require.NoError(t, wildcard.Err())
	assert.Equal(t, message(1, 100), held.Bytes())
	require.True(t, held.Release())
	requireNothingSpins(t)
	assert.Zero(t, l.Stats().RegisteredBytes+s.loop.Stats().RegisteredBytes)
	_, err = tryDial(testenv.Context(t), l, bound.Addr().String(), raw)
	require.Error(t, err)
	t.Log("with no device:", err)

	restore()
	again := s.listen(t, bound.Addr().String(), raw)
	for _, c := range []*client{dial(t, l, at(testenv.Host(), wildcard), qpactor.Config{}), dial(t, l, again.Addr().String(), raw)} {
		c.requireWorks(t)
		c.requireClosesCleanly(t)
	}
}

func TestIdleLoopLetsGoOfADeletedDevice(t *testing.T) {
	link := guestLink(t)
	s, l := newLocalServer(t), rig.NewTidyLoop(t, loop.Config{})
	address := at(testenv.Host(), s.listen(t, ":0", qpactor.Config{}))
	serve := func() {
		c := dial(t, l, address, qpactor.Config{})
		c.requireWorks(t)
		c.requireClosesCleanly(t)
		require.NoError(t, testenv.Receive(t, s.endings, "the server's OnClose"))
	}
	serve()
	// With no id left on the device, the connection manager has nobody to tell.
	restore := link.remove(t)
	requireNothingSpins(t)
	assert.Zero(t, l.Stats().RegisteredBytes+s.loop.Stats().RegisteredBytes)
	restore()
	serve()
}

func TestWildcardListenerServesTwoDevicesAndOutlivesOne(t *testing.T) {
	link := guestLink(t)
	s, l := newLocalServer(t), rig.NewTidyLoop(t, loop.Config{})
	listener := s.listen(t, ":0", qpactor.Config{})
	secondLink, secondHost := link.addSecond(t)
	first, second := dial(t, l, at(testenv.Host(), listener), qpactor.Config{}), dial(t, l, at(secondHost, listener), qpactor.Config{})
	assert.Equal(t, link.name, first.Memory().Device().Info().Name)
	assert.Equal(t, secondLink.name, second.Memory().Device().Info().Name)
	second.requireWorks(t)
	second.keepBusy(t)
	first.requireWorks(t)

	secondLink.remove(t)
	require.ErrorIs(t, second.ending(t), cmevents.ErrDeviceRemoved)
	require.ErrorIs(t, testenv.Receive(t, s.endings, "the server's OnClose"), cmevents.ErrDeviceRemoved)
	first.requireWorks(t)
	first.requireClosesCleanly(t)
}
