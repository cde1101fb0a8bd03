package selftest

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/rdmaloop/rdmaloop/mcast"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const joinTimeout = 10 * time.Second

// serverConn is the server's state for one connection. A connection may ask for one resource, which
// is a region, an endpoint or a member of a multicast group.
type serverConn struct {
	checkID checkID
	// hasResource is set once the connection has asked for a resource, even if opening it failed.
	hasResource bool
	region      *qpactor.Region
	endpoint    *qpactor.Endpoint
	member      *mcast.Endpoint
}

// closeResource ignores failures, because the client has gone and there is nobody to tell.
func (sc *serverConn) closeResource() {
	if sc.region != nil {
		_ = sc.region.Close()
	}
	if sc.endpoint != nil {
		_ = sc.endpoint.Close()
	}
	if sc.member != nil {
		_ = sc.member.Close()
	}
}

func (sc *serverConn) exposeRegion(c *qpactor.Conn) (descriptor []byte, err error) {
	rights := qpactor.AllowRead | qpactor.AllowWrite
	if c.QP().Capabilities().Has(verbs.CapAtomics) {
		rights |= qpactor.AllowAtomic
	}
	sc.region, err = c.Memory().Expose(regionSize, rights)
	if err != nil {
		return nil, err
	}
	copy(sc.region.Bytes(), pattern(regionSize, regionSeed))
	return sc.region.Remote().MarshalBinary()
}

func (sc *serverConn) openEndpoint(c *qpactor.Conn) (port []byte, err error) {
	config := qpactor.EndpointConfig{LocalAddr: c.LocalAddr().Addr()}
	sc.endpoint, err = qpactor.OpenEndpoint(c.Loop(), config, qpactor.EndpointHandler{
		OnDatagram: func(e *qpactor.Endpoint, d qpactor.Datagram) {
			_ = e.Send(d.From, d.Data) // The client repeats a datagram that gets no echo.
		},
	})
	if err != nil {
		return nil, err
	}
	ln, err := sc.endpoint.Listen(0)
	if err != nil {
		return nil, err
	}
	return binary.BigEndian.AppendUint16(nil, ln.Addr().Port()), nil
}

func (sc *serverConn) joinGroup(c *qpactor.Conn) (address []byte, err error) {
	local := c.LocalAddr().Addr()
	sc.member, err = mcast.Open(c.Loop(), mcast.Config{LocalAddr: local}, mcast.Handler{
		OnDatagram: func(e *mcast.Endpoint, d mcast.Datagram) {
			_ = e.Send(d.From, d.Data) // The client repeats a datagram that gets no echo.
		},
	})
	if err != nil {
		return nil, err
	}
	group := randomGroup(local).String()
	ctx, cancel := context.WithTimeout(context.Background(), joinTimeout)
	defer cancel()
	_, err = sc.member.Join(ctx, group, mcast.JoinConfig{})
	return []byte(group), err
}

// randomGroup picks a test group in the family of local. The group's last byte is from 1 to 254.
func randomGroup(local netip.Addr) netip.Addr {
	groups := testGroups4
	if local.Is6() {
		groups = testGroups6
	}
	address := groups.Addr().AsSlice()
	address[len(address)-1] = byte(1 + rand.N(254))
	group, _ := netip.AddrFromSlice(address) // The length is that of a valid address.
	return group
}
