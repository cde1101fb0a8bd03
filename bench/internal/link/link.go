// Package link joins two new network namespaces by emulated links, which have a delay and a rate.
// It carries IP packets between TUN devices, so TCP runs from end to end as on a real path. It
// needs root, and the programs ip and nsenter.
package link

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Shape describes the links. The zero value is none.
type Shape struct {
	Count int
	// RoundTrip is the delay there and back.
	RoundTrip time.Duration
	// Rate is each link's limit in each direction, in bytes a second, or 0 for none.
	Rate int
}

// ServerAddr is the server's address on the first link. Link i is the network 10.0.i.0/24.
const ServerAddr = "10.0.0.1"

// Network is the two namespaces and their links. The caller must close it.
type Network struct {
	server, client side
	carrying       sync.WaitGroup
}

// side is one namespace, with its end of each link.
type side struct {
	namespace *os.File
	ends      []*os.File
}

// New makes a network.
func New(ctx context.Context, shape Shape) (*Network, error) {
	const serverHost, clientHost = 1, 2
	n := new(Network)
	err := errors.Join(n.server.open(ctx, shape.Count, serverHost), n.client.open(ctx, shape.Count, clientHost))
	if err != nil {
		n.Close()
		return nil, fmt.Errorf("make emulated links, which needs root: %w", err)
	}
	for i := range shape.Count {
		n.carrying.Go(func() { shape.carry(n.server.ends[i], n.client.ends[i]) })
		n.carrying.Go(func() { shape.carry(n.client.ends[i], n.server.ends[i]) })
	}
	return n, nil
}

// Namespaces returns the paths by which another process can enter the two namespaces.
func (n *Network) Namespaces() (server, client string) { return n.server.path(), n.client.path() }

// Close removes the links, and lets go of the namespaces.
func (n *Network) Close() {
	n.server.close()
	n.client.close()
	n.carrying.Wait()
}

func (s *side) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), s.namespace.Fd()) }

func (s *side) close() {
	for _, file := range append(s.ends, s.namespace) {
		_ = file.Close() // A namespace that was never opened has nothing to close.
	}
}

// open makes the namespace on a thread that then ends. host is the last byte of its addresses.
func (s *side) open(ctx context.Context, links, host int) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		result <- s.openOnThisThread(ctx, links, host)
	}()
	return <-result
}

func (s *side) openOnThisThread(ctx context.Context, links, host int) (err error) {
	if unix.Gettid() == os.Getpid() {
		// The main thread never ends, so it must stay where it is.
		defer runtime.UnlockOSThread()
		return s.open(ctx, links, host)
	}
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return err
	}
	s.namespace, err = os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	commands := "link set lo up\n"
	for i := range links {
		name := fmt.Sprint("link", i)
		end, err := openTUN(name)
		if err != nil {
			return err
		}
		s.ends = append(s.ends, end)
		commands += fmt.Sprintf("link set %s up mtu %d txqueuelen %d\n", name, mtu, mostPackets)
		commands += fmt.Sprintf("address add 10.0.%d.%d/24 dev %s\n", i, host, name)
	}
	ip := exec.CommandContext(ctx, "ip", "-batch", "-")
	ip.Stdin = strings.NewReader(commands)
	if output, err := ip.CombinedOutput(); err != nil {
		return fmt.Errorf("ip: %s (%w)", output, err)
	}
	return nil
}

func openTUN(name string) (*os.File, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return nil, err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), name), nil
}
