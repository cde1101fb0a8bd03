package cmevents

import (
	"errors"
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

// tcpSharer is a provider's id whose listening socket is in this process.
type tcpSharer interface {
	ShareTCP(silence time.Duration) (net.Listener, error)
}

// ShareTCP returns a listener for the plain TCP clients that connect to a listening id's port. A
// client counts as plain if its first bytes are not those of an iWARP handshake, or if it sends
// nothing for the duration silence. Call ShareTCP once, and close the listener together with the
// id.
//
// Only the embedded provider can share a port, and others give [errors.ErrUnsupported]. On
// InfiniBand and RoCE the TCP port of the same number is free for [net.Listen].
func (id *ID) ShareTCP(silence time.Duration) (net.Listener, error) {
	const op = "share TCP port"
	sharer, ok := id.inner.(tcpSharer)
	if !ok {
		err := errs.Worded(errors.ErrUnsupported, "the provider has no socket in this process")
		return nil, &Error{Op: op, Addr: id.LocalAddr(), Err: err}
	}
	ln, err := sharer.ShareTCP(silence)
	if err != nil {
		return nil, &Error{Op: op, Addr: id.LocalAddr(), Err: err}
	}
	return ln, nil
}
