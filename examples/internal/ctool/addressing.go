package ctool

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
)

// Addressing holds the options that say where ucmatose and udaddy listen or connect.
type Addressing struct {
	// Server is the host that a client connects to. It is empty on the server itself.
	Server string
	// Bind is the local host, if one was given.
	Bind string
	// TOS is the type of service.
	TOS int
	// numeric forbids names, so that hosts must be IP addresses.
	numeric bool
}

// IsServer reports whether the options make this process the server.
func (a *Addressing) IsServer() bool { return a.Server == "" }

// AddOptions adds -s, -b, -f and -t.
func (a *Addressing) AddOptions(set *getopt.Set) {
	set.Text(&a.Server, "s", "server_address", "be the client of this server")
	set.Text(&a.Bind, "b", "bind_address", "the local address")
	set.Func("f", "address_format", "name (the default), or ip for numeric addresses only", a.setFormat)
	set.IntAnyBase(&a.TOS, "t", "tos", 0, math.MaxUint8, "the type of service")
}

func (a *Addressing) setFormat(format string) error {
	format = strings.ToLower(format)
	switch {
	case strings.HasPrefix(format, "ip"):
		a.numeric = true
	case strings.HasPrefix(format, "gid"):
		return ErrNativeIB
	case !strings.HasPrefix(format, "name"):
		fmt.Fprintln(os.Stderr, "Warning: unknown address format")
	}
	return nil
}

// ErrNativeIB is the error for an option that asks for AF_IB addresses.
var ErrNativeIB = errors.New("native InfiniBand addressing is not supported; use the port's IP (IPoIB) address")

// Resolve returns the "host:port" to dial or to listen on. On a client that was given -b, it also
// returns the address to dial from.
func (a *Addressing) Resolve(port string) (address string, from netip.Addr, err error) {
	if a.Bind != "" {
		from, err = a.lookUp(a.Bind)
		if err != nil {
			return "", netip.Addr{}, err
		}
	}
	switch {
	case a.Server != "":
		server, err := a.lookUp(a.Server)
		if err != nil {
			return "", netip.Addr{}, err
		}
		return net.JoinHostPort(server.String(), port), from, nil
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
		return netip.Addr{}, &net.DNSError{Name: host, Err: "not a numeric address, which -f ip asks for"}
	}
	found, err := net.ResolveIPAddr("ip", host)
	if err != nil {
		return netip.Addr{}, err
	}
	addr, _ = netip.AddrFromSlice(found.IP)
	return addr.Unmap().WithZone(found.Zone), nil
}
