// Package iwarpprobe asks, over a TCP connection of its own, whether a port speaks iWARP.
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

// Request is an MPA request of revision 3. Every iWARP stack drops that by itself, so no application
// sees it. Its private data is a line break, so that a server which reads lines answers too.
const Request = "MPA ID Req Frame" + "\x00\x03\x00\x02" + "\r\n"

const (
	replyKey = "MPA ID Rep Frame"
	// replyTimeout is what iWARP stacks allow a reply.
	replyTimeout = 10 * time.Second
	// hangUpDelay is how long a probe goes on after its caller has given up. A client
	// that hangs up before siw has accepted it closes that driver's listener.
	hangUpDelay = time.Second
)

// ErrNotIWARP is the verdict on a port that answered in another protocol.
var ErrNotIWARP = errors.New("the port belongs to a TCP server that does not speak iWARP")

// Run probes address, and returns the one of its IP addresses that took the connection. For a closed port
// it returns address and no error: an iWARP dial will fail too, and has the better words for that.
// A silent host or server gives [cmevents.ErrUnreachable], and the end of ctx its cause.
func Run(ctx context.Context, dialer net.Dialer, network, address string) (string, error) {
	namespace, err := netns.OfCaller()
	if err != nil {
		return "", err
	}
	probing, stop := context.WithCancel(context.WithoutCancel(ctx))
	reached, verdict := address, make(chan error, 1)
	go func() {
		defer stop()
		defer namespace.Close()
		verdict <- namespace.Do(func() error {
			c, err := dialer.DialContext(probing, network, address)
			if err != nil {
				return connectFailure(err)
			}
			defer c.Close()
			reached = c.RemoteAddr().String()
			return ask(probing, c)
		})
	}()
	select {
	case err := <-verdict:
		return reached, err
	case <-ctx.Done():
		time.AfterFunc(hangUpDelay, stop)
		return "", context.Cause(ctx)
	}
}

func connectFailure(err error) error {
	failure, _ := errors.AsType[*net.OpError](err)
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return nil
	case errors.Is(err, syscall.EHOSTUNREACH), errors.Is(err, syscall.ENETUNREACH), failure != nil && failure.Timeout():
		return fmt.Errorf("%w: %w", cmevents.ErrUnreachable, err)
	}
	return err
}

func ask(ctx context.Context, c net.Conn) error {
	_ = c.SetDeadline(time.Now().Add(replyTimeout)) // If c has failed, so does the write.
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()

	var reply [len(replyKey)]byte
	_, err := io.WriteString(c, Request)
	for n := 0; err == nil && n < len(reply); {
		var more int
		more, err = c.Read(reply[n:])
		n += more
		if !strings.HasPrefix(replyKey, string(reply[:n])) {
			return ErrNotIWARP
		}
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("%w: its TCP port gave no iWARP reply in %v: %w", cmevents.ErrUnreachable, replyTimeout, os.ErrDeadlineExceeded)
	}
	// The server has hung up, as iWARP stacks do, or has rejected the request in their format.
	return nil
}
