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

// watcher is the one reader of every device's async descriptor, and notices
// when a device is being removed.
//
// librdmacm keeps a device open for the life of the process, and removal of a
// software device waits for that to end. So the watcher has to run even when
// the program holds no object at all. It waits in a C thread, so that a program
// that has closed everything is left with no goroutine of ours.
type watcher struct {
	epoll int
	// uevents is the kernel's hotplug socket, or -1. rxe and siw raise no async
	// event on removal; hardware does, and does not wait for us.
	uevents int
}

var running atomic.Pointer[watcher]

func startWatcher() (*watcher, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("watch devices: %w", err)
	}
	w := &watcher{epoll: epoll, uevents: openUevents()}
	running.Store(w)
	if err = w.add(w.uevents); err == nil {
		if errno := C.rl_start_watcher(C.int(epoll)); errno != 0 {
			err = syscall.Errno(errno)
		}
	}
	if err != nil {
		_, _ = unix.Close(w.uevents), unix.Close(epoll)
		return nil, fmt.Errorf("watch devices: %w", err)
	}
	return w, nil
}

// openUevents returns -1 in a sandbox that forbids the socket.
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

func (w *watcher) add(fd int) error {
	if fd < 0 {
		return nil
	}
	return watchReadable(w.epoll, fd)
}

// drop may be repeated.
func (w *watcher) drop(fd int) { _ = unix.EpollCtl(w.epoll, unix.EPOLL_CTL_DEL, fd, nil) }

// watchReadable makes fd non-blocking and puts it in an epoll set.
func watchReadable(epoll, fd int) error {
	if err := unix.SetNonblock(fd, true); err != nil {
		return err
	}
	return unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN})
}

// readUevents empties the socket, and reports whether a device may have come, and whether one may have gone.
func (w *watcher) readUevents() (added, removed bool) {
	var message [512]byte
	for {
		n, _, err := unix.Recvfrom(w.uevents, message[:], unix.MSG_DONTWAIT)
		switch {
		case err == nil:
			added = added || bytes.HasPrefix(message[:n], []byte("add@")) && bytes.Contains(message[:n], []byte("/infiniband"))
			removed = removed || bytes.HasPrefix(message[:n], []byte("remove@"))
		case errors.Is(err, unix.ENOBUFS): // messages were lost
			added, removed = true, true
		default:
			return added, removed
		}
	}
}

//export rdmaloopWatcherWoke
func rdmaloopWatcherWoke() {
	added, removed := running.Load().readUevents()
	if added {
		// Otherwise librdmacm finds it by itself, on the thread that fetches its first event.
		C.rl_discover()
	}
	for _, value := range process.devices.Range {
		d := value.(*device)
		d.readAsyncEvents()
		if removed && d.vanished() {
			d.remove()
		}
	}
}
