package pair

import (
	"context"
	"errors"
	"io"
	"net"
	"strings"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// listenOnMany starts several listeners, and joins their addresses with spaces. With only one,
// connections in TIME_WAIT would use up the client's ports, and the search for a free one would be
// most of what is measured.
func listenOnMany(listen func() (address string)) (addresses string) {
	const listeners = 8
	var all []string
	for range listeners {
		all = append(all, listen())
	}
	return strings.Join(all, " ")
}

// keepVisiting calls visit with each of the addresses in turn.
func (c *caller) keepVisiting(addresses string, visit func(address string)) {
	all := strings.Fields(addresses)
	c.keepDoing(func() { visit(all[int(c.Sent.Load())%len(all)]) })
}

// managedConnects dials a managed connection, closes it, and waits until the server has closed too.
type managedConnects struct{ job }

func (m managedConnects) listen(on string) string {
	l := m.newLoop()
	return listenOnMany(func() string {
		return child.Must(qpactor.Listen(l, on, qpactor.Config{}, qpactor.Handler{})).Addr().String()
	})
}

func (m managedConnects) dial(addresses string, callers []*caller) {
	l := m.newLoop()
	closed := make(chan error, 1)
	handler := qpactor.Handler{OnClose: func(_ *qpactor.Conn, err error) { closed <- err }}
	go callers[0].keepVisiting(addresses, func(address string) {
		c := child.Must(qpactor.Dial(context.Background(), l, address, qpactor.Config{}, handler))
		child.Check(c.Close())
		child.Check(<-closed)
	})
}

// tcpConnects does the same with a TCP connection.
type tcpConnects struct{}

func (tcpConnects) listen(on string) string {
	return listenOnMany(func() string { return tcpStack.serve(on, awaitEOF) })
}

func (tcpConnects) dial(addresses string, callers []*caller) {
	go callers[0].keepVisiting(addresses, func(address string) {
		conn := tcpStack.connect(address).(*net.TCPConn)
		child.Check(conn.CloseWrite())
		child.Check(awaitEOF(conn))
		child.Check(conn.Close())
	})
}

func awaitEOF(conn net.Conn) error {
	_, err := conn.Read(make([]byte, 1))
	if errors.Is(err, io.EOF) {
		return nil
	}
	return child.Ended("the wait for a close", err)
}
