package ctool

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

func TestResult(t *testing.T) {
	for _, c := range []struct {
		err    error
		event  string
		status int
	}{
		{nil, "", 0},
		{fmt.Errorf("dial: %w", &cmevents.Error{Event: cmevents.EventRejected, Status: 28}), "REJECTED", 28},
		{&cmevents.Error{Event: cmevents.EventAddrError, Status: -110}, "ADDR_ERROR", -110},
		{&cmevents.Error{Event: cmevents.EventConnectError}, "CONNECT_ERROR", -1},
		{&cmevents.Error{Err: syscall.EADDRINUSE}, "", -1},
		{&net.DNSError{}, "", -2},
		{ExitError{Status: -22, Err: syscall.ENOMEM}, "", -22},
		{os.ErrDeadlineExceeded, "", -110},
	} {
		event, status := result(c.err)
		assert.Equal(t, c.event, event, "%#v", c.err)
		assert.Equal(t, c.status, status, "%#v", c.err)
	}
}

func TestResolve(t *testing.T) {
	for _, c := range []struct {
		Addressing
		address string
		from    netip.Addr
	}{
		{Addressing{}, ":7", netip.Addr{}},
		{Addressing{Bind: "::1"}, "[::1]:7", netip.Addr{}},
		{Addressing{Server: "127.0.0.2", Bind: "127.0.0.1"}, "127.0.0.2:7", netip.MustParseAddr("127.0.0.1")},
	} {
		address, from, err := c.Resolve("7")
		assert.NoError(t, err)
		assert.Equal(t, c.address, address)
		assert.Equal(t, c.from, from)
	}
	named := Addressing{Server: "localhost"}
	assert.NoError(t, named.setFormat("IPv4"))
	_, _, err := named.Resolve("7")
	assert.ErrorContains(t, err, "not a numeric address")
}

func TestCounter(t *testing.T) {
	c := NewCounter("things came")
	go func() { c.Add(); c.Add() }()
	assert.NoError(t, c.Wait(t.Context(), 2, 0))

	err := c.Wait(t.Context(), 3, time.Millisecond)
	assert.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.ErrorContains(t, err, "2 of 3 things came, then nothing for 1ms")

	ctx, fail := context.WithCancelCause(t.Context())
	cause := errors.New("broken")
	fail(cause)
	assert.Equal(t, cause, c.Wait(ctx, 2, 0), "a failure outranks a total that was reached")
}
