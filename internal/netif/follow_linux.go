package netif

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/netns"
)

// retryDelay is the pause after the interfaces could not be listed, which happens when the process
// has no descriptor to spare.
const retryDelay = time.Second

// watcher listens for changes to the interfaces of one network namespace. It exists, with a socket
// and a goroutine, only while it has followers.
type watcher struct {
	namespace *netns.Namespace
	// socket is a netlink socket, on which the kernel announces each change.
	socket    *os.File
	followers map[*follower]struct{}
}

// follower is one call of Follow.
type follower struct {
	addr     netip.Addr
	location location
	changed  func(Change)
}

var (
	// listing is held from taking a snapshot until the followers have been updated from it, so that
	// an older snapshot never overwrites a newer one. It is taken before mu.
	listing sync.Mutex
	// mu guards watchers and their sets of followers. Nothing blocks while holding it.
	mu       sync.Mutex
	watchers = map[*netns.Namespace]*watcher{}
)

// Follow calls changed whenever addr is added or removed, or its interface changes in state or MTU,
// until stop is called. Changes in quick succession may be reported as one.
//
// changed runs on a goroutine of this package, and must neither block nor call stop. Follow lists
// the interfaces, and so is a slow call. stop is quick.
func Follow(namespace *netns.Namespace, addr netip.Addr, changed func(Change)) (stop func(), err error) {
	listing.Lock()
	defer listing.Unlock()
	f := &follower{addr: addr, changed: changed}
	w, err := addFollower(namespace, f)
	if err != nil {
		return nil, fmt.Errorf("watch the network interfaces: %w", err)
	}
	now, err := w.list()
	if err != nil {
		w.remove(f)
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	f.location = now.locate(addr, 0)
	return func() { w.remove(f) }, nil
}

// addFollower adds f to the namespace's watcher, which it starts if there is none.
func addFollower(namespace *netns.Namespace, f *follower) (*watcher, error) {
	mu.Lock()
	defer mu.Unlock()
	w := watchers[namespace]
	if w == nil {
		w = &watcher{namespace: namespace, followers: map[*follower]struct{}{}}
		if err := namespace.Do(w.subscribe); err != nil {
			return nil, err
		}
		watchers[namespace] = w
		go w.run()
	}
	w.followers[f] = struct{}{}
	return w, nil
}

// subscribe opens the watcher's socket. It must run inside the watcher's namespace.
func (w *watcher) subscribe() error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	w.socket = os.NewFile(uintptr(fd), "netlink")
	return nil
}

func (w *watcher) remove(f *follower) {
	mu.Lock()
	defer mu.Unlock()
	delete(w.followers, f)
	if len(w.followers) == 0 && watchers[w.namespace] == w {
		delete(watchers, w.namespace)
		// A deadline in the past ends run, which closes the socket.
		_ = w.socket.SetReadDeadline(time.Unix(1, 0))
	}
}

// run updates the followers after each announcement, until the last of them has been removed.
func (w *watcher) run() {
	defer w.socket.Close()
	raw, err := w.socket.SyscallConn()
	if err != nil {
		return
	}
	for {
		if err := raw.Read(drain); err != nil {
			return
		}
		for !w.updateFollowers() {
			time.Sleep(retryDelay)
		}
	}
}

// drain discards the announcements in the socket, and reports whether there were any. A fresh
// snapshot follows, so their content does not matter, nor does ENOBUFS, which says that some were
// lost.
func drain(fd uintptr) (found bool) {
	var first [1]byte
	for {
		if _, err := unix.Read(int(fd), first[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return found
		}
		found = true
	}
}

// updateFollowers takes a snapshot, and tells each follower what has changed for its address. It
// reports false if it must be tried again.
func (w *watcher) updateFollowers() (done bool) {
	listing.Lock()
	defer listing.Unlock()
	now, err := w.list()
	mu.Lock()
	defer mu.Unlock()
	if err != nil {
		return len(w.followers) == 0
	}
	for f := range w.followers {
		before := f.location
		f.location = now.locate(f.addr, before.index)
		if f.location != before {
			f.changed(f.location.since(before))
		}
	}
	return true
}

// list takes a snapshot of the interfaces in the watcher's namespace.
func (w *watcher) list() (snapshot, error) {
	now := snapshot{}
	err := w.namespace.Do(func() error {
		interfaces, err := net.Interfaces()
		if err != nil {
			return err
		}
		for _, ifc := range interfaces {
			now[ifc.Index] = &iface{name: ifc.Name, mtu: ifc.MTU, up: ifc.Flags&net.FlagUp != 0}
		}
		return now.addAddresses()
	})
	return now, err
}

// addAddresses fills in the addresses of all interfaces with one request to the kernel. Package net
// would fetch the whole table again for each interface.
func (s snapshot) addAddresses() error {
	table, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return err
	}
	messages, err := syscall.ParseNetlinkMessage(table)
	for _, m := range messages {
		if m.Header.Type != unix.RTM_NEWADDR || len(m.Data) < unix.SizeofIfAddrmsg {
			continue
		}
		const indexOffset = 4 // of ifa_index in struct ifaddrmsg
		index := int(binary.NativeEndian.Uint32(m.Data[indexOffset:]))
		if owner := s[index]; owner != nil {
			owner.addrs = append(owner.addrs, localAddress(&m))
		}
	}
	return err
}

// localAddress returns this host's address from an RTM_NEWADDR message. On a point-to-point link
// IFA_ADDRESS is the peer's address, so IFA_LOCAL takes precedence over it.
func localAddress(m *syscall.NetlinkMessage) (addr netip.Addr) {
	attributes, _ := syscall.ParseNetlinkRouteAttr(m) // A malformed message has none.
	for _, a := range attributes {
		if a.Attr.Type == unix.IFA_LOCAL || (a.Attr.Type == unix.IFA_ADDRESS && !addr.IsValid()) {
			addr, _ = netip.AddrFromSlice(a.Value)
		}
	}
	return addr
}
