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

// DNS is the resolver behind [Name], for a test that changes its answers.
type DNS struct {
	Name  string
	serve atomic.Pointer[func(net.Conn)]
}

// NewDNS is [Name] with the means to change the answers.
func NewDNS(t testing.TB, addrs ...netip.Addr) *DNS {
	d := &DNS{Name: "server.test."}
	d.Answer(addrs...)
	usual := net.DefaultResolver
	t.Cleanup(func() { net.DefaultResolver = usual })
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go (*d.serve.Load())(server)
		return client, nil
	}}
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

// answerQuery speaks DNS as over TCP. If it fails, so does the lookup.
func answerQuery(conn net.Conn, addrs []netip.Addr) {
	defer conn.Close()
	var size uint16
	if binary.Read(conn, binary.BigEndian, &size) != nil {
		return
	}
	query := make([]byte, size)
	var m dnsmessage.Message
	if _, err := io.ReadFull(conn, query); err != nil || m.Unpack(query) != nil {
		return
	}
	question := m.Questions[0]
	m.Response, m.Authoritative, m.Additionals = true, true, nil
	header := dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class}
	for _, addr := range addrs {
		if addr.Is4() && question.Type == dnsmessage.TypeA {
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AResource{A: addr.As4()}})
		} else if addr.Is6() && question.Type == dnsmessage.TypeAAAA {
			m.Answers = append(m.Answers, dnsmessage.Resource{Header: header, Body: &dnsmessage.AAAAResource{AAAA: addr.As16()}})
		}
	}
	if answer, err := m.Pack(); err == nil {
		_, _ = conn.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...))
	}
}
