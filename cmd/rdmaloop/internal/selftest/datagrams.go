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

// resendEvery repeats a datagram that is not answered, since any may be lost.
const resendEvery = 250 * time.Millisecond

// echoes takes the answers to datagrams, and the failures to send them.
type echoes struct {
	data     chan []byte
	failures chan error
}

func newEchoes() echoes { return echoes{make(chan []byte, window), make(chan error, 1)} }

func (e echoes) arrived(d qpactor.Datagram) {
	select {
	case e.data <- bytes.Clone(d.Data):
	default:
	}
}

func (e echoes) failed(err error) {
	select {
	case e.failures <- err:
	default:
	}
}

// trySizes sends datagrams of sizes up to mtu, each until its echo comes.
func (e echoes) trySizes(ctx context.Context, mtu int, send func([]byte) error) (detail string, err error) {
	sizes, resent := []int{0, 1, 2, 3, 4, 63, 64, 65, mtu / 2, mtu - 1, mtu}, 0
	for _, size := range sizes {
		tries, err := e.try(ctx, size, send)
		if err != nil {
			return "", fmt.Errorf("a datagram of %d bytes, sent %d times: %w", size, tries, err)
		}
		resent += tries - 1
	}
	detail = fmt.Sprintf("%d sizes from 0 to %d bytes", len(sizes), mtu)
	if resent > 0 {
		detail += fmt.Sprintf(", after %d repeats", resent)
	}
	return detail, nil
}

func (e echoes) try(ctx context.Context, size int, send func([]byte) error) (tries int, err error) {
	payload := func(size int) []byte { return pattern(size, uint64(size)) }
	for resend := time.After(0); ; {
		select {
		case <-resend:
			tries++
			resend, err = time.After(resendEvery), send(payload(size))
		case got := <-e.data:
			// One of another size is a late answer to an earlier repeat.
			if err = compare(got, payload(len(got))); len(got) == size {
				return tries, err
			}
		case err = <-e.failures:
		case <-ctx.Done():
			err = fmt.Errorf("no answer: %w", context.Cause(ctx))
		}
		if err != nil {
			return tries, err
		}
	}
}

// datagramMTU is the lesser of the two ends', and at least what any port has.
func (s *session) datagramMTU(own int) int { return max(min(own, s.report.Peer.MTU), 256) }

func checkDatagrams(ctx context.Context, s *session) (string, error) {
	port, err := s.ask(ctx, askEndpoint)
	if err != nil {
		return "", err
	}
	if len(port) != 2 {
		return "", errNotSelftest
	}
	answers, to := newEchoes(), netip.AddrPortFrom(s.conn.RemoteAddr().Addr(), binary.BigEndian.Uint16(port))
	e, err := qpactor.DialEndpoint(ctx, s.loop, to.String(), qpactor.EndpointConfig{LocalAddr: s.conn.LocalAddr().Addr()}, qpactor.EndpointHandler{
		OnDatagram:  func(_ *qpactor.Endpoint, d qpactor.Datagram) { answers.arrived(d) },
		OnSendError: func(_ *qpactor.Endpoint, _ qpactor.Peer, err error) { answers.failed(err) },
	})
	if err != nil {
		return "", err
	}
	defer e.Close()
	return answers.trySizes(ctx, s.datagramMTU(e.MTU()), func(data []byte) error { return e.Send(e.Peer(), data) })
}

func checkMulticast(ctx context.Context, s *session) (string, error) {
	name, err := s.ask(ctx, askGroup)
	if err != nil {
		return "", err
	}
	addr, err := netip.ParseAddr(string(name))
	if err != nil || !isTestGroup(addr) {
		return "", errNotSelftest
	}
	answers := newEchoes()
	e, err := mcast.Open(s.loop, mcast.Config{LocalAddr: s.conn.LocalAddr().Addr()}, mcast.Handler{
		OnUnicast:   func(_ *mcast.Endpoint, d qpactor.Datagram) { answers.arrived(d) },
		OnSendError: func(_ *mcast.Endpoint, _ qpactor.Peer, err error) { answers.failed(err) },
	})
	if err != nil {
		return "", err
	}
	defer e.Close()
	group, err := e.Join(ctx, addr.String(), mcast.JoinConfig{})
	if errors.Is(err, errors.ErrUnsupported) {
		return "", fmt.Errorf("%w: %w", errLacking, err)
	} else if err != nil {
		return "", err
	}
	detail, err := answers.trySizes(ctx, s.datagramMTU(e.MTU()), group.Publish)
	if err != nil {
		return "", fmt.Errorf("to %s: %w; if the network does not carry multicast between these hosts, use --skip multicast", addr, err)
	}
	return detail + ", to " + addr.String(), nil
}
