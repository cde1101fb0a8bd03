package testenv

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"sync/atomic"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
)

// Name returns a host name that has these addresses until the test ends. It
// replaces the process's resolver by one that sends nothing, so do not call it in a parallel test.
func Name(t testing.TB, addrs ...netip.Addr) string { return NewDNS(t, addrs...).Name }

// DNS is a stand-in for the name server, for a test that changes the answers as it goes.
type DNS struct {
	// Name is the host name to look up.
	Name string
	// serve handles each connection from the resolver.
	serve atomic.Pointer[func(net.Conn)]
}

// NewDNS replaces the process's resolver until the test ends, by one that sends nothing and at
// first answers with these addresses. Do not call it in a parallel test.
func NewDNS(t testing.TB, addrs ...netip.Addr) *DNS {
	d := &DNS{Name: "server.test."}
	d.Answer(addrs...)
	usual := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = usual })
	dial := func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		serve := *d.serve.Load()
		go serve(server)
		return client, nil
	}
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: dial}
	return d
}

// Answer gives later queries these addresses.
func (d *DNS) Answer(addrs ...netip.Addr) {
	d.serve.Store(new(func(conn net.Conn) { answerQuery(conn, addrs) }))
}

// Fail hangs up on later queries.
func (d *DNS) Fail() { d.serve.Store(new(func(conn net.Conn) { _ = conn.Close() })) }

// FallSilent leaves later queries unanswered until the test ends.
func (d *DNS) FallSilent(t testing.TB) {
	d.serve.Store(new(func(conn net.Conn) {
		<-t.Context().Done()
		_ = conn.Close()
	}))
}

// answerQuery answers one query, which is framed as DNS over TCP is. It reports no errors, because
// the lookup fails if it does.
func answerQuery(conn net.Conn, addrs []netip.Addr) {
	defer conn.Close()
	var size uint16
	if binary.Read(conn, binary.BigEndian, &size) != nil {
		return
	}
	query := make([]byte, size)
	if _, err := io.ReadFull(conn, query); err != nil {
		return
	}
	var m dnsmessage.Message
	if m.Unpack(query) != nil {
		return
	}

	m.Response = true
	m.Authoritative = true
	m.Additionals = nil
	question := m.Questions[0]
	header := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}
	for _, addr := range addrs {
		var body dnsmessage.ResourceBody
		switch {
		case addr.Is4() && question.Type == dnsmessage.TypeA:
			body = &dnsmessage.AResource{A: addr.As4()}
		case addr.Is6() && question.Type == dnsmessage.TypeAAAA:
			body = &dnsmessage.AAAAResource{AAAA: addr.As16()}
		default:
			continue
		}
		m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: body})
	}
	answer, err := m.Pack()
	if err != nil {
		return
	}
	length := binary.BigEndian.AppendUint16(nil, uint16(len(answer)))
	_, _ = conn.Write(append(length, answer...))
}
