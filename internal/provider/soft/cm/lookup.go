//go:build linux

package cm

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/datagram"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/sys"
)

const (
	// maxResendInterval is where the interval between a client's tries stops doubling.
	maxResendInterval = time.Second
	// lookupBufferSize has one byte more than a lookup packet, so that an oversize packet shows.
	lookupBufferSize = datagram.LookupSize + 1
)

// lookup is what a connect means for a UD client: it asks the server for its QP number and qkey,
// and repeats the question until it has an answer.
type lookup struct {
	// token is random, and the server's reply must have it.
	token  uint64
	packet []byte
	resend engine.Alarm
}

func randomToken() uint64 {
	var token [8]byte
	_, _ = rand.Read(token[:]) // It never fails.
	return binary.NativeEndian.Uint64(token[:])
}

// startLookup sends a UD client's request. Once it has returned nil, the outcome comes as an event.
func (i *id) startLookup(param provider.ConnParam) error {
	if err := checkPrivateData(param.PrivateData, datagram.MaxRequestData); err != nil {
		return err
	}
	i.applyTOS()
	request := datagram.Lookup{Space: uint16(i.space), Token: randomToken(), PrivateData: param.PrivateData}
	i.state = connecting
	i.lookup = &lookup{token: request.Token, packet: request.Append(nil)}
	if err := i.connectUDP(); err != nil {
		i.lookupFailed(err)
		return nil
	}
	i.sendLookup(i.manager.Timeouts.LookupResend, i.manager.Timeouts.Reply)
	return nil
}

// connectUDP ties the socket to the server, and watches it for the reply.
func (i *id) connectUDP() error {
	// A socket that the user bound has been refusing lookups until now.
	i.pump.Forget(i.fd)
	if err := sock.Connect(i.fd, i.peer); err != nil {
		return err
	}
	i.setRoute(sock.BoundAddr(i.fd), i.route.Remote)
	return i.watchAttempt(sys.Readable, i.readLookupReply)
}

// sendLookup sends the request now, and again after interval, for as long as there is time left.
func (i *id) sendLookup(interval, timeLeft time.Duration) {
	if timeLeft <= 0 {
		i.lookupFailed(fmt.Errorf("no answer to a datagram lookup in %v: %w", i.manager.Timeouts.Reply, unix.ETIMEDOUT))
		return
	}
	if _, errno := sock.Send(i.fd, i.lookup.packet, 0); errno != 0 && !sock.Transient(errno) {
		i.lookupFailed(errno)
		return
	}
	i.lookup.resend.Set(min(interval, timeLeft), &i.manager.mu, func() {
		i.sendLookup(min(2*interval, maxResendInterval), timeLeft-interval)
	})
}

func (i *id) lookupFailed(err error) {
	event := provider.Event{Type: provider.EventUnreachable, Status: eventStatus(err), Cause: err}
	if errors.Is(err, unix.ECONNREFUSED) {
		// ICMP has said that the port is closed.
		event = provider.Event{Type: provider.EventUnreachable, Status: int32(datagram.NoListener)}
	}
	i.endAttempt(event)
}

// readLookupReply reads one packet, and ends the lookup if the packet is the server's reply.
func (i *id) readLookupReply() {
	packet := make([]byte, lookupBufferSize)
	n, errno := sock.Recv(i.fd, packet, 0)
	if errno != 0 && !sock.Transient(errno) {
		i.lookupFailed(errno)
		return
	}
	reply, err := datagram.ParseLookup(packet[:n], expectReply)
	if err != nil || reply.Token != i.lookup.token {
		return
	}
	event := provider.Event{
		Type:   provider.EventUnreachable,
		Status: int32(reply.Outcome),
		Conn:   provider.ConnParam{PrivateData: reply.PrivateData},
	}
	if reply.Outcome == datagram.Accepted {
		event.Type = provider.EventEstablished
		event.UD = provider.UDParam{Path: i.pathTo(i.route.Remote.Addr()), QP: reply.QP, QKey: reply.QKey}
	}
	i.endAttempt(event)
}
