package selftest

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	// mostEquipped bounds the connections that hold a region, an endpoint or a group.
	mostEquipped = 16
	joinTimeout  = 10 * time.Second
)

// Listen serves runs at address. The loop must not be inline.
func Listen(l *loop.Loop, address string) (*qpactor.Listener, error) {
	return qpactor.Listen(l, address, serverConfig(), newServer().handler())
}

func serverConfig() qpactor.Config {
	return qpactor.Config{MaxMessageSize: largestMessage, MaxConns: 2 * MostConnections}
}

type server struct {
	mu       sync.Mutex
	runs     map[runID]*tally
	equipped int
}

// visit is the state of one of the server's connections.
type visit struct {
	run      runID
	equipped bool
	region   *qpactor.Region
	endpoint *qpactor.Endpoint
	member   *mcast.Endpoint
}

func newServer() *server { return &server{runs: map[runID]*tally{}} }

func (s *server) handler() qpactor.Handler {
	return qpactor.Handler{
		OnRequest: s.admit,
		OnMessage: s.serve,
		OnWriteImmediate: func(c *qpactor.Conn, w qpactor.WriteNotice) {
			abortOn(c, c.Send(writeNotice(w.Immediate, w.Length)))
		},
		OnClose: s.ended,
	}
}

func abortOn(c *qpactor.Conn, err error) {
	if err != nil {
		c.Abort(err)
	}
}

func (s *server) admit(r *qpactor.Request) {
	id, ok := bytes.CutPrefix(r.PrivateData(), []byte(hello))
	if !ok || len(id) != len(runID{}) {
		_ = r.Reject([]byte(refusal)) // It fails only if the client has given up.
		return
	}
	run := runID(id)
	c, err := r.Accept([]byte(hello))
	if err != nil {
		return
	}
	qpactor.State[visit](c).run = run
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.runs[run] == nil {
		s.runs[run] = new(tally)
	}
	s.runs[run].Open++
}

func (s *server) ended(c *qpactor.Conn, cause error) {
	v := qpactor.State[visit](c)
	// The client has gone, so there is nobody to tell of a failure here.
	if v.region != nil {
		_ = v.region.Close()
	}
	if v.endpoint != nil {
		_ = v.endpoint.Close()
	}
	if v.member != nil {
		_ = v.member.Close()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if v.equipped {
		s.equipped--
	}
	t := s.runs[v.run]
	if cause == nil {
		t.Clean++
	} else if t.Broken++; !errors.Is(cause, qpactor.ErrReset) {
		t.Surprise = cause.Error()
	}
	if t.Open--; t.Open == 0 {
		delete(s.runs, v.run)
	}
}

func (s *server) serve(c *qpactor.Conn, m qpactor.Message) {
	switch {
	case m.HasImmediate:
		abortOn(c, c.SendImmediate(m.Data, m.Immediate))
	case len(m.Data) == 0 || request(m.Data[0]) == askEcho:
		abortOn(c, c.Send(m.Data))
	case request(m.Data[0]) == askClose:
		abortOn(c, c.Close())
	case len(m.Data) != requestSize:
		c.Abort(errors.New("the client sent a malformed request"))
	default:
		answer, err := s.answer(c, qpactor.State[visit](c), request(m.Data[0]), binary.BigEndian.Uint32(m.Data[4:]))
		status := byte(answerOK)
		if err != nil {
			if status, answer = answerFailed, []byte(err.Error()); errors.Is(err, errors.ErrUnsupported) {
				status = answerUnsupported
			}
		}
		abortOn(c, c.Send(append([]byte{status}, answer...)))
	}
}

func (s *server) answer(c *qpactor.Conn, v *visit, asked request, argument uint32) ([]byte, error) {
	switch {
	case asked == askPeer:
		return json.Marshal(describe(c))
	case asked == askTally:
		s.mu.Lock()
		defer s.mu.Unlock()
		return json.Marshal(s.runs[v.run])
	case asked == askChecksum && v.region != nil:
		return checksum(v.region.Bytes()[:min(argument, regionSize)]), nil
	case asked == askRegion:
		return s.equip(c, v, v.expose)
	case asked == askEndpoint:
		return s.equip(c, v, v.openEndpoint)
	case asked == askGroup:
		return s.equip(c, v, v.joinGroup)
	default:
		return nil, fmt.Errorf("request %q is unknown, or out of turn", byte(asked))
	}
}

// equip lets a connection have one thing that takes memory.
func (s *server) equip(c *qpactor.Conn, v *visit, open func(*qpactor.Conn) ([]byte, error)) ([]byte, error) {
	s.mu.Lock()
	allowed := !v.equipped && s.equipped < mostEquipped
	if allowed {
		v.equipped = true
		s.equipped++
	}
	s.mu.Unlock()
	if !allowed {
		return nil, fmt.Errorf("the server gives one region, endpoint or group to each of at most %d connections; try again later", mostEquipped)
	}
	return open(c)
}

func describe(c *qpactor.Conn) Peer {
	device := c.Memory().Device()
	info := device.Info()
	port, _ := device.Port(c.ID().Port()) // An MTU of 0 says that this failed.
	// Datagrams do not depend on what this connection's peer can do.
	capabilities := c.QP().Capabilities() | info.Capabilities&(verbs.CapUD|verbs.CapMulticast)
	return Peer{c.Loop().Provider().Name(), info.Name, info.Driver, info.Firmware, port.ActiveMTU, capabilities}
}

func (v *visit) expose(c *qpactor.Conn) (descriptor []byte, err error) {
	rights := qpactor.AllowRead | qpactor.AllowWrite
	if c.QP().Capabilities().Has(verbs.CapAtomics) {
		rights |= qpactor.AllowAtomic
	}
	if v.region, err = c.Memory().Expose(regionSize, rights); err != nil {
		return nil, err
	}
	copy(v.region.Bytes(), pattern(regionSize, regionSeed))
	return v.region.Remote().MarshalBinary()
}

// A datagram that cannot be echoed is as good as lost, and the client sends it again.

func (v *visit) openEndpoint(c *qpactor.Conn) (port []byte, err error) {
	v.endpoint, err = qpactor.OpenEndpoint(c.Loop(), qpactor.EndpointConfig{LocalAddr: c.LocalAddr().Addr()}, qpactor.EndpointHandler{
		OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) { _ = e.Send(d.From, d.Data) },
	})
	if err != nil {
		return nil, err
	}
	ln, err := v.endpoint.Listen(0)
	if err != nil {
		return nil, err
	}
	return binary.BigEndian.AppendUint16(nil, ln.Addr().Port()), nil
}

func (v *visit) joinGroup(c *qpactor.Conn) (group []byte, err error) {
	local := c.LocalAddr().Addr()
	v.member, err = mcast.Open(c.Loop(), mcast.Config{LocalAddr: local}, mcast.Handler{
		OnDatagram: func(e *mcast.Endpoint, d mcast.Datagram) { _ = e.Send(d.From, d.Data) },
	})
	if err != nil {
		return nil, err
	}
	last := byte(1 + rand.N(254))
	addr := netip.AddrFrom4([4]byte{239, 255, 71, last})
	if local.Is6() {
		addr = netip.AddrFrom16([16]byte{0: 0xff, 1: 0x15, 14: 0x71, 15: last})
	}
	ctx, cancel := context.WithTimeout(context.Background(), joinTimeout)
	defer cancel()
	_, err = v.member.Join(ctx, addr.String(), mcast.JoinConfig{})
	return []byte(addr.String()), err
}

// isTestGroup keeps a server from having a client publish to any group but those that joinGroup picks.
func isTestGroup(addr netip.Addr) bool {
	return netip.MustParsePrefix("239.255.71.0/24").Contains(addr) || netip.MustParsePrefix("ff15::7100/120").Contains(addr)
}
