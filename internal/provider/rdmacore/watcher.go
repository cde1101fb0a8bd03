//go:build cgo && linux

package rdmacore

// int rl_start_watcher(int epoll);
// void rl_discover(void);
import "C"

import (
	"bytes"
	"errors"
	"fmt"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
)

// watcher is the only reader of the devices' async descriptors, and it notices when a device is
// being removed.
//
// librdmacm keeps a device open for the life of the process, and the removal of a software device
// waits until it is closed. So the watcher has to run even when the program holds no object at all.
// It waits in a C thread, so that a program that has closed everything is left with no goroutine of
// this package.
type watcher struct {
	epoll int
	// uevents is the kernel's hotplug socket, or -1. It is needed for rxe and siw, which raise no
	// async event when they are removed. A hardware device does raise such an event, and its
	// removal does not wait for this process.
	uevents int
}

// runningWatcher is how the callback from the C thread finds the watcher.
var runningWatcher atomic.Pointer[watcher]

func startWatcher() (*watcher, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("watch devices: %w", err)
	}
	w := &watcher{epoll: epoll, uevents: openUevents()}
	runningWatcher.Store(w)
	if err := w.start(); err != nil {
		_ = unix.Close(w.uevents)
		_ = unix.Close(epoll)
		return nil, fmt.Errorf("watch devices: %w", err)
	}
	return w, nil
}

func (w *watcher) start() error {
	if err := w.add(w.uevents); err != nil {
		return err
	}
	if errno := C.rl_start_watcher(C.int(w.epoll)); errno != 0 {
		return syscall.Errno(errno)
	}
	return nil
}

// openUevents opens the hotplug socket. It returns -1 if that fails, as it does in some sandboxes.
func openUevents() int {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, unix.NETLINK_KOBJECT_UEVENT)
	if err != nil {
		return -1
	}
	const fromKernel = 1
	if unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: fromKernel}) != nil {
		_ = unix.Close(fd)
		return -1
	}
	return fd
}

// add watches fd, unless it is negative.
func (w *watcher) add(fd int) error {
	if fd < 0 {
		return nil
	}
	return watchReadable(w.epoll, fd)
}

// drop stops watching fd. Repeating it is harmless.
func (w *watcher) drop(fd int) { _ = unix.EpollCtl(w.epoll, unix.EPOLL_CTL_DEL, fd, nil) }

// watchReadable makes fd non-blocking and puts it in an epoll set.
func watchReadable(epoll, fd int) error {
	if err := unix.SetNonblock(fd, true); err != nil {
		return err
	}
	return unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN})
}

// readUevents empties the hotplug socket, and reports whether a device may have been added, and
// whether one may have been removed.
func (w *watcher) readUevents() (added, removed bool) {
	var message [512]byte
	for {
		n, _, err := unix.Recvfrom(w.uevents, message[:], unix.MSG_DONTWAIT)
		switch {
		case err == nil:
			text := message[:n]
			if bytes.HasPrefix(text, []byte("add@")) && bytes.Contains(text, []byte("/infiniband")) {
				added = true
			}
			if bytes.HasPrefix(text, []byte("remove@")) {
				removed = true
			}
		case errors.Is(err, unix.ENOBUFS):
			// Messages were lost, so anything may have happened.
			added = true
			removed = true
		default:
			return added, removed
		}
	}
}

// rdmaloopWatcherWoke is called by the C thread whenever a watched descriptor is readable.
//
//export rdmaloopWatcherWoke
func rdmaloopWatcherWoke() {
	added, removed := runningWatcher.Load().readUevents()
	if added {
		// Otherwise librdmacm would list the device itself, on the wrong thread. See discovery.c.
		C.rl_discover()
	}
	for _, value := range process.devices.Range {
		d := value.(*device)
		d.readAsyncEvents()
		if removed && d.nodeIsGone() {
			d.remove()
		}
	}
}
