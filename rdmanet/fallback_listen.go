package rdmanet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/fallback"
)

var errIWARPOwnsPort = fmt.Errorf("kernel iWARP owns its TCP port, so plain TCP needs a second one; set Fallback.Port at both ends: %w", syscall.EADDRINUSE)

// mixedListener takes RDMA and plain TCP.
type mixedListener struct {
	// rdma is nil at an address that no device has.
	rdma     *listener
	tcp      net.Listener
	fallback *Fallback
	plain    chan tcpClient

	closing sync.Once
	closed  chan struct{}
}

// tcpClient is the result of one Accept of the TCP listener.
type tcpClient struct {
	conn net.Conn
	err  error
}

func (lc *ListenConfig) listenMixed(ctx context.Context, set *settings, address string) (net.Listener, error) {
	ln := &mixedListener{fallback: lc.Fallback, plain: make(chan tcpClient), closed: make(chan struct{})}
	network := tcpNetwork(set.config.Family)
	listenRDMA := func() (*listener, error) { return lc.listen(set, address) }
	listenTCP := func(rdma *listener) (err error) {
		if rdma == nil {
			ln.tcp, err = new(net.ListenConfig).Listen(ctx, network, ln.fallback.tcpAddress(address))
		} else {
			ln.tcp, err = ln.fallback.listenBeside(ctx, rdma, network)
		}
		return err
	}
	var err error
	if ln.rdma, err = fallback.Listen(address, listenRDMA, listenTCP); err != nil {
		return nil, setupFailed("listen", err)
	}
	go ln.acceptTCP()
	return ln, nil
}

func (f *Fallback) listenBeside(ctx context.Context, rdma *listener, network string) (net.Listener, error) {
	at, id := rdma.below.Addr(), rdma.below.ID()
	port := cmp.Or(f.Port, at.Port())
	if port == at.Port() {
		tcp, err := id.ShareTCP(cmp.Or(f.Silence, defaultSilence))
		if !errors.Is(err, errors.ErrUnsupported) {
			return tcp, err
		}
		if fallback.OwnsTCPPort(rdma.loop.Provider(), rdma.below) {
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
		case ln.plain <- tcpClient{c, err}:
		case <-ln.closed:
			if err == nil {
				discard(c)
			}
			return
		}
	}
}

func (ln *mixedListener) Accept() (net.Conn, error) {
	var streams <-chan *Conn
	var stopped <-chan struct{}
	if ln.rdma != nil {
		streams, stopped = ln.rdma.ready, ln.rdma.below.Done()
		if err := ln.rdma.loop.MayWait(); err != nil {
			return nil, setupFailed("accept", err)
		}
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
