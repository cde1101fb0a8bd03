//go:build linux

package soft

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// abandonDial keeps the socket of a dial that is given up open, until the server answers or has had time
// to accept it. A client that hangs up while it is still in the kernel's queue closes a siw listener.
func (i *id) abandonDial() {
	if i.state != connecting || !i.reliable() {
		return
	}
	if _, err := unix.Getpeername(i.fd); err != nil {
		// TCP has not connected, so the server has nothing in its queue.
		return
	}
	connected := i.handshake.sent
	if connected.IsZero() {
		connected = time.Now()
	}
	i.pump.forget(i.fd)
	socket := os.NewFile(uintptr(i.fd), "abandoned dial")
	i.fd = noSocket
	go func() {
		defer socket.Close()
		if socket.SetReadDeadline(connected.Add(i.dev.timeouts.unaccepted)) == nil {
			_, _ = socket.Read(make([]byte, 1)) // Any outcome ends the wait.
		}
	}()
}
