// Command manualqp connects two RC queue pairs with verbs alone, without the
// connection manager: the two sides swap their parameters over TCP, move their
// QPs through INIT, RTR and RTS, and pass a message each way.
//
//	manualqp -listen 192.0.2.1:18515
//	manualqp -dial 192.0.2.1:18515
//
// It needs InfiniBand or RoCE. On RoCE the TCP connection's local address picks
// the device, so use the address of the RDMA interface.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/rdmaloop/rdmaloop/verbs"
)

func main() {
	listen := flag.String("listen", "", "wait for the peer at this TCP `address`")
	dial := flag.String("dial", "", "reach the peer at this TCP `address`")
	message := flag.String("message", "hello", "the `text` to send")
	timeout := flag.Duration("timeout", 10*time.Second, "how long to wait, once the peer is there")
	flag.Parse()
	if (*listen == "") == (*dial == "") || flag.NArg() > 0 || len(*message) > maxMessage || *timeout <= 0 {
		fmt.Fprintf(os.Stderr, "manualqp: give one of -listen and -dial, a positive -timeout, and a message of up to %d bytes\n", maxMessage)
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
	conn, err := meet(listen, dial, timeout)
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

	e, err := newEndpoint(ports, conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr())
	if err != nil {
		return err
	}
	return errors.Join(converse(ctx, e, conn, message), e.close())
}

func meet(listen, dial string, timeout time.Duration) (net.Conn, error) {
	if dial != "" {
		return net.DialTimeout("tcp", dial, timeout)
	}
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	fmt.Println("listening on", listener.Addr())
	return listener.Accept()
}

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
	// The peer may still need this QP to acknowledge its message.
	return barrier(conn)
}

// port is an active port of a device whose QPs can be connected by hand.
type port struct {
	device *verbs.Device
	verbs.PortInfo
}

func usablePorts() (ports []port, err error) {
	provider, err := verbs.Open(verbs.Auto)
	if err != nil {
		return nil, err
	}
	devices, err := provider.Devices()
	if err != nil {
		return nil, err
	}
	obstacles := []error{errors.New("found no active InfiniBand or RoCE port")}
	for _, device := range devices {
		info := device.Info()
		if !info.Capabilities.Has(verbs.CapManualConnect) {
			obstacles = append(obstacles, fmt.Errorf(
				"%s is an %s device, whose QPs connect only through the connection manager (package cmevents)", device, info.Transport))
			continue
		}
		for number := range info.Ports {
			switch p, err := device.Port(uint8(number + 1)); {
			case err != nil:
				obstacles = append(obstacles, err)
			case p.State != verbs.PortActive:
				obstacles = append(obstacles, fmt.Errorf("port %d of %s is %s", p.Number, device, p.State))
			default:
				ports = append(ports, port{device, p})
			}
		}
	}
	if len(ports) == 0 {
		return nil, errors.Join(obstacles...)
	}
	return ports, nil
}
