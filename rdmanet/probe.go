package rdmanet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

const (
	// probeRequest is an MPA request for markers, which siw and the embedded provider
	// refuse by themselves. Its private data is a line break, so that a server which reads lines answers too.
	probeRequest = "MPA ID Req Frame" + "\x80\x01\x00\x02" + "\r\n"
	replyKey     = "MPA ID Rep Frame"
	// probeTimeout is what iWARP stacks allow a reply.
	probeTimeout = 10 * time.Second
)

var errNotIWARP = errors.New("the port belongs to a TCP server that does not speak iWARP")

// probe fails if the port's TCP server is not iWARP's. The device must not find that out by
// itself: siw, as of Linux 6.12, crashes the kernel when another protocol answers its dial.
// So of a name's addresses, the route keeps only the one that was asked.
func (r *route) probe(ctx context.Context) error {
	c, err := r.dialTCP(ctx)
	if err != nil {
		// The RDMA dial will meet no TCP server either, and has the better words for that.
		return context.Cause(ctx)
	}
	defer c.Close()
	r.address = c.RemoteAddr().String()
	limit := probeTimeout
	if handshake := r.set.config.HandshakeTimeout; handshake > 0 {
		limit = min(limit, handshake)
	}
	_ = c.SetDeadline(time.Now().Add(limit))
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()

	var reply [len(replyKey)]byte
	_, err = io.WriteString(c, probeRequest)
	for n := 0; err == nil && n < len(reply); {
		var more int
		more, err = c.Read(reply[n:])
		if n += more; !strings.HasPrefix(replyKey, string(reply[:n])) {
			return errNotIWARP
		}
	}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fmt.Errorf("%w: its TCP port gave no iWARP reply in %v: %w", cmevents.ErrUnreachable, limit, os.ErrDeadlineExceeded)
	}
	// An iWARP stack may also just hang up.
	return nil
}
