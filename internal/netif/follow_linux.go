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

// lookAgain is the pause after the interfaces could not be listed, as for want of a descriptor.
const lookAgain = time.Second

// watcher hears of the changes in one network namespace. It has a socket and a goroutine while it has followers.
type watcher struct {
	namespace *netns.Namespace
	news      *os.File
	followers map[*follower]struct{}
}

type follower struct {
	addr    netip.Addr
	place   place
	changed func(Change)
}

var (
	// listing is held from a look at the interfaces until it has been acted on, so that an older one never follows a newer.
	listing sync.Mutex
	// mu guards watchers and all that they hold. Nothing waits under it.
	mu       sync.Mutex
	watchers = map[*netns.Namespace]*watcher{}
)

// Follow calls changed whenever addr comes or goes, or its interface changes in state or MTU, until stop. Changes in quick succession may come as
// one. changed runs on a goroutine of this package, and must neither wait nor call stop. Follow is slow, and stop is not.
func Follow(namespace *netns.Namespace, addr netip.Addr, changed func(Change)) (stop func(), err error) {
	listing.Lock()
	defer listing.Unlock()
	f := &follower{addr: addr, changed: changed}
	w, err := enrol(namespace, f)
	if err != nil {
		return nil, fmt.Errorf("watch the network interfaces: %w", err)
	}
	now, err := w.list()
	if err != nil {
		w.remove(f)
		return nil, fmt.Errorf("list the network interfaces: %w", err)
	}
	f.place = now.locate(addr, 0)
	return func() { w.remove(f) }, nil
}

func enrol(namespace *netns.Namespace, f *follower) (*watcher, error) {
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

func (w *watcher) subscribe() error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	w.news = os.NewFile(uintptr(fd), "netlink")
	return nil
}

func (w *watcher) remove(f *follower) {
	mu.Lock()
	defer mu.Unlock()
	delete(w.followers, f)
	if len(w.followers) == 0 && watchers[w.namespace] == w {
		delete(watchers, w.namespace)
		_ = w.news.SetReadDeadline(time.Unix(1, 0)) // That ends run, which closes the socket.
	}
}

func (w *watcher) run() {
	defer w.news.Close()
	raw, err := w.news.SyscallConn()
	for err == nil {
		if err = raw.Read(drain); err == nil {
			for !w.review() {
				time.Sleep(lookAgain)
			}
		}
	}
}

// drain reports whether there was news. Its content does not matter, nor that some was lost, since a fresh look follows.
func drain(fd uintptr) (found bool) {
	var first [1]byte
	for {
		if _, err := unix.Read(int(fd), first[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return found
		}
		found = true
	}
}

// review tells the followers what has changed for them, and reports false if it must be tried again.
func (w *watcher) review() (done bool) {
	listing.Lock()
	defer listing.Unlock()
	now, err := w.list()
	mu.Lock()
	defer mu.Unlock()
	if err != nil {
		return len(w.followers) == 0
	}
	for f := range w.followers {
		before := f.place
		f.place = now.locate(f.addr, before.index)
		if f.place != before {
			f.changed(f.place.since(before))
		}
	}
	return true
}

func (w *watcher) list() (host, error) {
	now := host{}
	err := w.namespace.Do(func() error {
		interfaces, err := net.Interfaces()
		if err != nil {
			return err
		}
		for _, ifc := range interfaces {
			now[ifc.Index] = &link{name: ifc.Name, mtu: ifc.MTU, up: ifc.Flags&net.FlagUp != 0}
		}
		return now.addAddresses()
	})
	return now, err
}

// addAddresses asks the kernel once, where package net would ask for all addresses again for each interface.
func (h host) addAddresses() error {
	table, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return err
	}
	messages, err := syscall.ParseNetlinkMessage(table)
	for _, m := range messages {
		if m.Header.Type != unix.RTM_NEWADDR || len(m.Data) < unix.SizeofIfAddrmsg {
			continue
		}
		const indexOffset = 4
		if l := h[int(binary.NativeEndian.Uint32(m.Data[indexOffset:]))]; l != nil {
			l.addrs = append(l.addrs, ownAddress(&m))
		}
	}
	return err
}

// ownAddress returns this host's end of an address, which on a point-to-point link also names the peer's.
func ownAddress(m *syscall.NetlinkMessage) (addr netip.Addr) {
	attributes, _ := syscall.ParseNetlinkRouteAttr(m) // A malformed message has none.
	for _, a := range attributes {
		if a.Attr.Type == unix.IFA_LOCAL || a.Attr.Type == unix.IFA_ADDRESS && !addr.IsValid() {
			addr, _ = netip.AddrFromSlice(a.Value)
		}
	}
	return addr
}
