// Package ctool is what the ports of librdmacm's C tools share: their common
// options, their closing lines and exit statuses, and a way to wait for callbacks.
package ctool

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
)

// Parse reads the command line. After a mistake or -h it prints the usage and exits with status.
func Parse(name string, set *getopt.Set, status int) {
	err := set.Parse(os.Args[1:])
	if err == nil {
		return
	}
	if !errors.Is(err, getopt.ErrHelp) {
		fmt.Fprintf(os.Stderr, "%s: %v\n", name, err)
	}
	fmt.Print(set.Usage(name))
	os.Exit(status)
}

// Load is how much ucmatose, udaddy and mckey send.
type Load struct {
	Connections, Count, Size int
	// Timeout is how long to wait without progress. Zero means for ever.
	Timeout time.Duration
}

// AddOptions sets the C tools' defaults, and adds -c, -C, -S and --timeout, whose default the caller sets first.
func (l *Load) AddOptions(set *getopt.Set) {
	l.Connections, l.Count, l.Size = 1, 10, 100
	set.Int(&l.Connections, "c", "connections", 1, 1<<20, "how many connections (default 1)")
	set.Int(&l.Count, "C", "message_count", 0, 1<<20, "messages on each connection (default 10)")
	set.Int(&l.Size, "S", "message_size", 0, 1<<30, "bytes in each message (default 100)")
	set.Duration(&l.Timeout, "timeout", "time", fmt.Sprintf("give up after this long without progress; 0 is never (default %v)", l.Timeout))
}

// Messages is how many messages each connection carries one way: as in C, none if they would be empty.
func (l *Load) Messages() int {
	if l.Size == 0 {
		return 0
	}
	return l.Count
}

// Addressing is where ucmatose and udaddy listen or connect.
type Addressing struct {
	// Server is empty on the server itself.
	Server, Bind string
	TOS          int
	numeric      bool
}

// AddOptions adds -s, -b, -f and -t.
func (a *Addressing) AddOptions(set *getopt.Set) {
	set.Text(&a.Server, "s", "server_address", "be the client of this server")
	set.Text(&a.Bind, "b", "bind_address", "the local address")
	set.Func("f", "address_format", "name (the default), or ip for numeric addresses only", a.setFormat)
	set.Code(&a.TOS, "t", "tos", 0, math.MaxUint8, "the type of service")
}

func (a *Addressing) setFormat(format string) error {
	switch format = strings.ToLower(format); {
	case strings.HasPrefix(format, "ip"):
		a.numeric = true
	case strings.HasPrefix(format, "gid"):
		return ErrNativeIB
	case !strings.HasPrefix(format, "name"):
		fmt.Fprintln(os.Stderr, "Warning: unknown address format")
	}
	return nil
}

// ErrNativeIB refuses the options that ask for AF_IB.
var ErrNativeIB = errors.New("native InfiniBand addressing is not supported; use the port's IP (IPoIB) address")

// Resolve returns the "host:port" to dial or to listen on, and the address that a client dials from, if -b gave one.
func (a *Addressing) Resolve(port string) (address string, from netip.Addr, err error) {
	if a.Bind != "" {
		if from, err = a.lookUp(a.Bind); err != nil {
			return "", from, err
		}
	}
	switch {
	case a.Server != "":
		server, err := a.lookUp(a.Server)
		return net.JoinHostPort(server.String(), port), from, err
	case a.Bind != "":
		return net.JoinHostPort(from.String(), port), netip.Addr{}, nil
	default:
		return ":" + port, netip.Addr{}, nil
	}
}

func (a *Addressing) lookUp(host string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(host)
	if err == nil {
		return addr, nil
	}
	if a.numeric {
		return addr, &net.DNSError{Name: host, Err: "not a numeric address, which -f ip asks for"}
	}
	found, err := net.ResolveIPAddr("ip", host)
	if err != nil {
		return addr, err
	}
	addr, _ = netip.AddrFromSlice(found.IP)
	return addr.Unmap().WithZone(found.Zone), nil
}
