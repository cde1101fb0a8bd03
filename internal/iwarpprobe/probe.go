// Package iwarpprobe finds out whether a TCP port speaks iWARP. It asks over a TCP connection of
// its own, with a request that no iWARP application ever sees.
package iwarpprobe

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/netns"
)

// Request is what a probe sends: an MPA request of revision 3. Every iWARP stack drops such a
// request by itself, so no application sees it. Its private data is a line break, so that a server
// that reads whole lines answers too.
const Request = "MPA ID Req Frame" + // the key
	"\x00\x03" + // no flags, and the revision
	"\x00\x02" + "\r\n" // the length of the private data, and the data

const (
	// replyKey begins every MPA reply.
	replyKey = "MPA ID Rep Frame"
	// replyTimeout is how long iWARP stacks wait for a reply.
	replyTimeout = 10 * time.Second
	// hangUpDelay is how long a probe goes on after its caller has given up. If a client hangs up
	// before siw has accepted its connection, that driver closes its listener.
	hangUpDelay = time.Second
)

// ErrNotIWARP means that the port answered in another protocol.
var ErrNotIWARP = errors.New("the port belongs to a TCP server that does not speak iWARP")

// Run probes address, in the network namespace of the calling thread. If an iWARP dial is worth
// making, it returns the address to dial, which is the IP address that took the connection. For a
// closed port it returns address itself and no error, because the dial will fail with a better one.
//
// The error is [ErrNotIWARP] for a server of another protocol, [cmevents.ErrUnreachable] for a host
// or a server that stays silent, and the context's cause if ctx ends first.
func Run(ctx context.Context, dialer net.Dialer, network, address string) (string, error) {
	namespace, err := netns.OfCaller()
	if err != nil {
		return "", err
	}
	// The probe outlives ctx by hangUpDelay, so it has a goroutine and a context of its own.
	probeCtx, stopProbe := context.WithCancel(context.WithoutCancel(ctx))
	reached := address
	verdict := make(chan error, 1)
	go func() {
		defer stopProbe()
		defer namespace.Close()
		verdict <- namespace.Do(func() error {
			c, err := dialer.DialContext(probeCtx, network, address)
			if err != nil {
				return verdictOnDial(err)
			}
			defer c.Close()
			reached = c.RemoteAddr().String()
			return ask(probeCtx, c)
		})
	}()
	select {
	case err := <-verdict:
		return reached, err
	case <-ctx.Done():
		time.AfterFunc(hangUpDelay, stopProbe)
		return "", context.Cause(ctx)
	}
}

// verdictOnDial returns Run's error for a TCP dial that failed with err.
func verdictOnDial(err error) error {
	opErr, ok := errors.AsType[*net.OpError](err)
	timedOut := ok && opErr.Timeout()
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return nil
	case timedOut || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH):
		return fmt.Errorf("%w: %w", cmevents.ErrUnreachable, err)
	default:
		return err
	}
}

// ask sends the request, and judges the server by what comes back. It stops at the first byte that
// cannot be part of an MPA reply.
func ask(ctx context.Context, c net.Conn) error {
	_ = c.SetDeadline(time.Now().Add(replyTimeout)) // If c has failed, so does the write.
	stopWatching := context.AfterFunc(ctx, func() { _ = c.Close() })
	defer stopWatching()

	_, err := io.WriteString(c, Request)
	var reply [len(replyKey)]byte
	received := 0
	for err == nil && received < len(reply) {
		var n int
		n, err = c.Read(reply[received:])
		received += n
		if !strings.HasPrefix(replyKey, string(reply[:received])) {
			return ErrNotIWARP
		}
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("%w: its TCP port gave no iWARP reply in %v: %w",
			cmevents.ErrUnreachable, replyTimeout, os.ErrDeadlineExceeded)
	}
	// The server has hung up, as iWARP stacks do, or has rejected the request with an MPA reply.
	return nil
}
