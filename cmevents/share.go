package cmevents

import (
	"errors"
	"net"
	"time"
)

// tcpSharer is a provider's id whose listening socket is in this process.
type tcpSharer interface {
	ShareTCP(silence time.Duration) (net.Listener, error)
}

// ShareTCP returns a listener for the plain TCP clients of a listening id's
// port: those whose first bytes are not iWARP's, and those that send none for
// silence. Call it once, and close the listener together with the id.
//
// Only the embedded provider can do that, and others give [errors.ErrUnsupported].
// On InfiniBand and RoCE the TCP port of that number is free for [net.Listen].
func (id *ID) ShareTCP(silence time.Duration) (net.Listener, error) {
	const op = "share TCP port"
	sharer, ok := id.inner.(tcpSharer)
	if !ok {
		return nil, &Error{Op: op, Addr: id.LocalAddr(), Err: explain("the provider has no socket in this process", errors.ErrUnsupported)}
	}
	ln, err := sharer.ShareTCP(silence)
	if err != nil {
		return nil, &Error{Op: op, Addr: id.LocalAddr(), Err: err}
	}
	return ln, nil
}
