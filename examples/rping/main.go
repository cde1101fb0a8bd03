// Rping plays ping-pong by RDMA READ and WRITE, and talks to librdmacm's rping in either role.
//
//	rping -s -v                      # the server
//	rping -c -a HOST -C 10 -vV       # the client
//
// In each round the client names a region of its memory, which the server
// READs, and then a second one, into which the server WRITEs the text back.
package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/rdmaloop/rdmaloop/examples/internal/ctool"
	"github.com/rdmaloop/rdmaloop/examples/internal/getopt"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const (
	minSize, maxSize = 23, math.MaxUint16
	// Every SEND is a region's address (8 bytes), key (4) and length (4), big-endian, or as many bytes that only mean "go ahead".
	messageSize = 16
)

type options struct {
	server, client, persistent, verbose, validate bool
	host, from                                    string
	port, size, count                             int
	timeout                                       time.Duration
}

func main() {
	o := options{port: 7174, size: 64, timeout: 10 * time.Second}
	var set getopt.Set
	set.Bool(&o.server, "s", "be the server")
	set.Bool(&o.client, "c", "be the client")
	set.Text(&o.host, "a", "address", "the server's address")
	set.Text(&o.from, "I", "address", "the address that the client connects from")
	set.Int(&o.port, "p", "port", 0, math.MaxUint16, "the server's port (default 7174); with 0 it picks one")
	set.Int(&o.size, "S", "size", minSize, maxSize, "bytes in a ping (default 64)")
	set.Int(&o.count, "C", "count", 0, math.MaxInt32, "how many pings (default 0, which is no end)")
	set.Bool(&o.verbose, "v", "print each ping")
	set.Bool(&o.validate, "V", "check each ping that comes back")
	set.Bool(&o.persistent, "P", "serve any number of clients, until interrupted")
	set.Duration(&o.timeout, "timeout", "time", "give up on a peer that is silent for this long; 0 is never (default 10s)")
	ctool.Parse("rping", &set, int(syscall.EINVAL))
	if o.server == o.client || o.client && o.host == "" {
		fmt.Fprintln(os.Stderr, "rping: give -s, or -c and -a")
		fmt.Print(set.Usage("rping"))
		os.Exit(int(syscall.EINVAL))
	}
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "rping:", err)
		os.Exit(255)
	}
}

func run(o options) error {
	l, err := loop.New(loop.Config{})
	if err != nil {
		return err
	}
	defer l.Close()
	address := net.JoinHostPort(o.host, strconv.Itoa(o.port))
	config := qpactor.Config{Raw: true, RecvSize: messageSize, ReadDepth: 1, HandshakeTimeout: o.timeout, IdleTimeout: o.timeout}
	if o.timeout == 0 {
		config.HandshakeTimeout = -1
	}
	if o.server {
		return serve(l, address, config, o)
	}
	return ping(l, address, config, o)
}

func encode(r qpactor.Remote) []byte {
	b := binary.BigEndian.AppendUint64(make([]byte, 0, messageSize), r.Addr)
	b = binary.BigEndian.AppendUint32(b, r.Key)
	return binary.BigEndian.AppendUint32(b, uint32(r.Length))
}

func checkLength(message []byte) error {
	if len(message) != messageSize {
		return fmt.Errorf("a message of %d bytes came, and rping's have %d", len(message), messageSize)
	}
	return nil
}

func decode(b []byte, rights qpactor.Rights) (qpactor.Remote, error) {
	if err := checkLength(b); err != nil {
		return qpactor.Remote{}, err
	}
	r := qpactor.Remote{
		Addr: binary.BigEndian.Uint64(b), Key: binary.BigEndian.Uint32(b[8:]),
		Length: uint64(binary.BigEndian.Uint32(b[12:])), Rights: rights,
	}
	if r.Length == 0 || r.Length > maxSize {
		return r, fmt.Errorf("the client offers %d bytes, and a ping has from 1 to %d", r.Length, maxSize)
	}
	return r, nil
}

// text returns a ping up to its NUL. It is quoted if it has bytes that a terminal would act on.
func text(ping []byte) string {
	ping, _, _ = bytes.Cut(ping, []byte{0})
	if bytes.ContainsFunc(ping, func(r rune) bool { return r < ' ' || r > '~' }) {
		return strconv.QuoteToASCII(string(ping))
	}
	return string(ping)
}
