package selftest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// resendInterval is how long to wait for a datagram's echo before sending the datagram again.
const resendInterval = 250 * time.Millisecond

// checkDatagrams echoes datagrams through an endpoint that the server opens.
func checkDatagrams(ctx context.Context, cl *client) (string, error) {
	port, err := cl.ask(ctx, askEndpoint)
	if err != nil {
		return "", err
	}
	if len(port) != 2 {
		return "", service.WrongServer()
	}
	address := netip.AddrPortFrom(cl.conn.RemoteAddr().Addr(), binary.BigEndian.Uint16(port))
	echoes := newDatagramEchoes()
	config := qpactor.EndpointConfig{LocalAddr: cl.conn.LocalAddr().Addr()}
	e, err := qpactor.DialEndpoint(ctx, cl.run.loop, address.String(), config, qpactor.EndpointHandler{
		OnDatagram:  func(_ *qpactor.Endpoint, d qpactor.Datagram) { echoes.onDatagram(d) },
		OnSendError: func(_ *qpactor.Endpoint, _ qpactor.Peer, err error) { echoes.onSendError(err) },
	})
	if err != nil {
		return "", err
	}
	defer e.Close()
	send := func(data []byte) error { return e.Send(e.Peer(), data) }
	return echoes.trySizes(ctx, cl.run.sharedMTU(e.MTU()), send)
}

// checkMulticast publishes datagrams to a group that the server has joined. The echoes come back
// by unicast.
func checkMulticast(ctx context.Context, cl *client) (string, error) {
	name, err := cl.ask(ctx, askGroup)
	if err != nil {
		return "", err
	}
	addr, err := netip.ParseAddr(string(name))
	// A server must not be able to make its client publish to a group that others use.
	isTestGroup := testGroups4.Contains(addr) || testGroups6.Contains(addr)
	if err != nil || !isTestGroup {
		return "", service.WrongServer()
	}
	echoes := newDatagramEchoes()
	e, err := mcast.Open(cl.run.loop, mcast.Config{LocalAddr: cl.conn.LocalAddr().Addr()}, mcast.Handler{
		OnUnicast:   func(_ *mcast.Endpoint, d qpactor.Datagram) { echoes.onDatagram(d) },
		OnSendError: func(_ *mcast.Endpoint, _ qpactor.Peer, err error) { echoes.onSendError(err) },
	})
	if err != nil {
		return "", err
	}
	defer e.Close()
	group, err := e.Join(ctx, addr.String(), mcast.JoinConfig{})
	if errors.Is(err, errors.ErrUnsupported) {
		return "", fmt.Errorf("%w: %w", errUnsupported, err)
	}
	if err != nil {
		return "", err
	}
	detail, err := echoes.trySizes(ctx, cl.run.sharedMTU(e.MTU()), group.Publish)
	if err != nil {
		return "", fmt.Errorf("to %s: %w; if the network does not carry multicast between these hosts, "+
			"use --skip multicast", addr, err)
	}
	return detail + ", to " + addr.String(), nil
}

// sharedMTU returns the size of the largest datagram that both ends take. A server that could not
// learn its MTU has reported 0, so the result is never below the least MTU that any port has.
func (r *runner) sharedMTU(own int) int {
	const minMTU = 256
	return max(min(own, r.report.Peer.MTU), minMTU)
}

// datagramEchoes passes what an endpoint's callbacks hear to the goroutine of a check. It drops
// whatever does not fit in its channels.
type datagramEchoes struct {
	received   chan []byte
	sendErrors chan error
}

func newDatagramEchoes() datagramEchoes {
	return datagramEchoes{received: make(chan []byte, maxUnanswered), sendErrors: make(chan error, 1)}
}

func (e datagramEchoes) onDatagram(d qpactor.Datagram) {
	select {
	case e.received <- bytes.Clone(d.Data):
	default:
	}
}

func (e datagramEchoes) onSendError(err error) {
	select {
	case e.sendErrors <- err:
	default:
	}
}

// trySizes echoes datagrams of several sizes up to mtu.
func (e datagramEchoes) trySizes(ctx context.Context, mtu int, send func([]byte) error) (detail string, err error) {
	sizes := []int{0, 1, 2, 3, 4, 63, 64, 65, mtu / 2, mtu - 1, mtu}
	repeats := 0
	for _, size := range sizes {
		tries, err := e.trySize(ctx, size, send)
		if err != nil {
			return "", fmt.Errorf("a datagram of %d bytes, sent %d times: %w", size, tries, err)
		}
		repeats += tries - 1
	}
	detail = fmt.Sprintf("%d sizes from 0 to %d bytes", len(sizes), mtu)
	if repeats > 0 {
		detail += fmt.Sprintf(", after %d repeats", repeats)
	}
	return detail, nil
}

// trySize sends a datagram again and again until its echo comes, since any datagram may be lost.
func (e datagramEchoes) trySize(ctx context.Context, size int, send func([]byte) error) (tries int, err error) {
	nextTry := time.After(0)
	for {
		select {
		case <-nextTry:
			tries++
			nextTry = time.After(resendInterval)
			if err := send(datagramPayload(size)); err != nil {
				return tries, err
			}
		case got := <-e.received:
			if err := compare(got, datagramPayload(len(got))); err != nil {
				return tries, err
			}
			// An echo of another size is a late answer to an earlier datagram.
			if len(got) == size {
				return tries, nil
			}
		case err := <-e.sendErrors:
			return tries, err
		case <-ctx.Done():
			return tries, fmt.Errorf("no answer: %w", context.Cause(ctx))
		}
	}
}

// datagramPayload depends on the size alone, so that an echo can be checked however late it comes.
func datagramPayload(size int) []byte { return pattern(size, uint64(size)) }
