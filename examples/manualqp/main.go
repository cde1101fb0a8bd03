// Manualqp connects two RC queue pairs with verbs alone, without the connection manager. The two
// sides swap their parameters over TCP, move their QPs through INIT, RTR and RTS, and pass a
// message each way.
//
//	manualqp -listen 192.0.2.1:18515
//	manualqp -dial 192.0.2.1:18515
//
// It needs InfiniBand or RoCE. On RoCE the TCP connection's local address picks the device, so use
// the address of the RDMA interface. The verbs calls are in endpoint.go.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"time"
)

func main() {
	listen := flag.String("listen", "", "wait for the peer at this TCP `address`")
	dial := flag.String("dial", "", "reach the peer at this TCP `address`")
	message := flag.String("message", "hello", "the `text` to send")
	timeout := flag.Duration("timeout", 10*time.Second, "how long to wait, once the peer is there")
	flag.Parse()
	hasOneRole := (*listen != "") != (*dial != "")
	inRange := len(*message) <= maxMessage && *timeout > 0
	if !hasOneRole || !inRange || flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "manualqp: give one of -listen and -dial, a positive -timeout, "+
			"and a message of up to %d bytes\n", maxMessage)
		flag.PrintDefaults()
		os.Exit(2)
	}
	if err := run(*listen, *dial, *message, *timeout); err != nil {
		fmt.Fprintln(os.Stderr, "manualqp:", err)
		os.Exit(1)
	}
}

func run(listen, dial, message string, timeout time.Duration) error {
	ports, err := usablePorts()
	if err != nil {
		return err
	}
	conn, err := connectTCP(listen, dial, timeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	deadline := time.Now().Add(timeout)
	if err := conn.SetDeadline(deadline); err != nil {
		return err
	}
	ctx, cancel := context.WithDeadline(context.Background(), deadline)
	defer cancel()

	local := conn.LocalAddr().(*net.TCPAddr).AddrPort()
	e, err := newEndpoint(ports, local.Addr())
	if err != nil {
		return err
	}
	err = converse(ctx, e, conn, message)
	return errors.Join(err, e.close())
}

// converse connects the endpoint to the peer at the other end of conn, and swaps messages with it.
func converse(ctx context.Context, e *endpoint, conn net.Conn, message string) error {
	peer, err := swap(conn, e.local)
	if err != nil {
		return err
	}
	fmt.Printf("local:  %s\nremote: %s\n", e.local, peer)
	if err := e.connect(peer); err != nil {
		return err
	}
	// A QP drops what arrives before RTR, so neither side sends until both are ready.
	if err := barrier(conn); err != nil {
		return err
	}
	received, err := e.exchange(ctx, message)
	if err != nil {
		return err
	}
	fmt.Printf("received %q\n", received)
	// The peer may still be waiting for this QP to acknowledge its message, so neither side closes
	// its QP until both are done.
	return barrier(conn)
}
