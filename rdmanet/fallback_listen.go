package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmevents"
)

// portTries is how often a listener for port 0 looks for a number that both RDMA and TCP have free.
const portTries = 16

var errIWARPOwnsPort = fmt.Errorf("kernel iWARP owns its TCP port, so plain TCP needs a second one; set Fallback.Port at both ends: %w", syscall.EADDRINUSE)

// mixedListener takes RDMA and plain TCP.
type mixedListener struct {
	// rdma is nil at an address that no device has.
	rdma     *listener
	tcp      net.Listener
	fallback *Fallback
	plain    chan attempt

	closing sync.Once
	closed  chan struct{}
}

func (lc *ListenConfig) listenMixed(ctx context.Context, set *settings, address string) (net.Listener, error) {
	ln := &mixedListener{fallback: lc.Fallback, plain: make(chan attempt), closed: make(chan struct{})}
	err := ln.bind(ctx, lc, set, address)
	for try := 1; try < portTries && errors.Is(err, syscall.EADDRINUSE) && !errors.Is(err, errIWARPOwnsPort) &&
		lc.Fallback.Port == 0 && strings.HasSuffix(address, ":0"); try++ {
		err = ln.bind(ctx, lc, set, address)
	}
	if err != nil {
		return nil, setupFailed("listen", err)
	}
	go ln.acceptTCP()
	return ln, nil
}

func (ln *mixedListener) bind(ctx context.Context, lc *ListenConfig, set *settings, address string) (err error) {
	plain := tcpNetwork(set.config.Family)
	ln.rdma, err = lc.listen(set, address)
	if errors.Is(err, syscall.EADDRNOTAVAIL) && !errors.Is(err, syscall.EADDRINUSE) {
		ln.tcp, err = new(net.ListenConfig).Listen(ctx, plain, ln.fallback.tcpAddress(address))
	} else if err == nil {
		if ln.tcp, err = ln.listenBesideRDMA(ctx, plain); err != nil {
			_ = ln.rdma.Close()
		}
	}
	return err
}

func (ln *mixedListener) listenBesideRDMA(ctx context.Context, network string) (net.Listener, error) {
	at, id := ln.rdma.below.Addr(), ln.rdma.below.ID()
	port := cmp.Or(ln.fallback.Port, at.Port())
	if port == at.Port() {
		tcp, err := id.ShareTCP(cmp.Or(ln.fallback.Silence, defaultSilence))
		if !errors.Is(err, errors.ErrUnsupported) {
			return tcp, err
		}
		taken, _ := iWARPShare(ln.rdma.provider)
		if device := id.Device(); device != nil {
			taken = isIWARP(device)
		}
		if taken {
			return nil, errIWARPOwnsPort
		}
	}
	return new(net.ListenConfig).Listen(ctx, network, netip.AddrPortFrom(at.Addr(), port).String())
}

// acceptTCP runs one client ahead of Accept. It passes errors on, so that the caller decides when to try again.
func (ln *mixedListener) acceptTCP() {
	for {
		c, err := ln.tcp.Accept()
		select {
		case ln.plain <- attempt{overTCP, c, err}:
		case <-ln.closed:
			discard(attempt{overTCP, c, err})
			return
		}
	}
}

func (ln *mixedListener) Accept() (net.Conn, error) {
	var streams <-chan *Conn
	var stopped <-chan struct{}
	if ln.rdma != nil {
		streams, stopped = ln.rdma.ready, ln.rdma.below.Done()
	}
	for {
		select {
		case c := <-streams:
			return ln.fallback.counted(c), nil
		case a := <-ln.plain:
			if a.err != nil {
				return nil, a.err
			}
			return ln.fallback.counted(a.conn), nil
		case <-stopped:
			// A host that has lost its device is one more host without one.
			if err := ln.rdma.below.Err(); !errors.Is(err, cmevents.ErrDeviceRemoved) {
				return nil, setupFailed("accept", err)
			}
			stopped = nil
		case <-ln.closed:
			return nil, &net.OpError{Op: "accept", Net: networkName, Addr: ln.Addr(), Err: net.ErrClosed}
		}
	}
}

func (ln *mixedListener) Close() error {
	ln.closing.Do(func() { close(ln.closed) })
	err := ln.tcp.Close()
	if ln.rdma != nil {
		err = cmp.Or(ln.rdma.Close(), err)
	}
	return err
}

func (ln *mixedListener) Addr() net.Addr {
	if ln.rdma == nil {
		return ln.tcp.Addr()
	}
	return ln.rdma.Addr()
}
