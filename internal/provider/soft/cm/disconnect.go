//go:build linux

package cm

import (
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

func (i *id) Disconnect() error {
	return i.whileOpen(func() error {
		switch {
		case !i.reliable():
			return errs.Invalid("a UD id has no connection")
		case i.state == connecting:
			i.abandonDial()
			i.endAttempt(provider.Event{Type: provider.EventConnectError, Status: eventStatus(unix.ECONNABORTED)})
		case i.state < connected:
			return errs.Invalid("the id is not connected")
		}
		i.mu.Lock()
		i.disconnecting = true
		i.mu.Unlock()
		i.endStream()
		return nil
	})
}

// endStream ends the id's connection, if it has one. The QP then calls StreamEnded.
func (i *id) endStream() {
	if i.streamQP != nil {
		i.streamQP.Disconnect(i)
	}
}

// StreamEnded takes back the socket of a stream that has ended, and reports the disconnection. If
// bytes are still on their way, it gives the socket to a lingerer. The caller holds the QP's lock,
// and need not hold the manager's lock.
func (i *id) StreamEnded(fd int, cause error) {
	i.mu.Lock()
	backlogRequest := backlogRequestFor(i.ends())
	orderly := i.disconnecting
	i.mu.Unlock()

	event := provider.Event{Type: provider.EventDisconnected, Cause: cause}
	sock.CloseWrite(fd)
	if _, delivered := checkDelivery(fd, backlogRequest); delivered {
		sock.CloseUnicast(fd)
		i.report(event)
		return
	}
	var onDelivered func()
	if orderly {
		// After a Disconnect, the event waits until the last bytes are out.
		onDelivered = func() { i.report(provider.Event{Type: provider.EventDisconnected, Cause: cause}) }
	}
	l := i.manager.lingerers.start(fd, backlogRequest, &i.manager.Timeouts, onDelivered)
	i.mu.Lock()
	i.lingerer = l
	i.mu.Unlock()
	if !orderly {
		i.report(event)
	}
}

// currentLingerer returns nil unless the id's stream has ended with bytes on their way. It does not
// need the manager's lock.
func (i *id) currentLingerer() *lingerer {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.lingerer
}

func (i *id) AwaitDelivery() {
	if l := i.currentLingerer(); l != nil && l.orderly {
		<-l.delivered
	}
}
