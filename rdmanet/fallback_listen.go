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

var errIWARPOwnsPort = fmt.Errorf("kernel iWARP owns its TCP port, so plain TCP needs another port; "+
	"set Fallback.Port at both ends: %w", syscall.EADDRINUSE)

// fallbackListener is a net.Listener that takes both RDMA and plain TCP.
type fallbackListener struct {
	// rdma is nil if no device has the address.
	rdma     *listener
	tcp      net.Listener
	fallback *Fallback
	// tcpAccepts brings the results of tcp.Accept from the goroutine that runs acceptTCP.
	tcpAccepts chan acceptResult

	closeOnce sync.Once
	closed    chan struct{}
}

type acceptResult struct {
	conn net.Conn
	err  error
}

func (lc *ListenConfig) listenWithFallback(ctx context.Context, s *settings, address string) (net.Listener, error) {
	ln := &fallbackListener{fallback: lc.Fallback, tcpAccepts: make(chan acceptResult), closed: make(chan struct{})}
	listenRDMA := func() (*listener, error) { return lc.listenRDMA(s, address) }
	listenTCP := func(rdma *listener) (err error) {
		if rdma == nil {
			ln.tcp, err = new(net.ListenConfig).Listen(ctx, s.tcpNetwork(), ln.fallback.tcpAddress(address))
		} else {
			ln.tcp, err = ln.fallback.listenBeside(ctx, rdma, s.tcpNetwork())
		}
		return err
	}
	rdma, err := fallback.Listen(address, listenRDMA, listenTCP)
	if err != nil {
		return nil, setupFailed("listen", err)
	}
	ln.rdma = rdma
	go ln.acceptTCP()
	return ln, nil
}

// listenBeside listens for plain TCP at the IP address of an RDMA listener.
func (f *Fallback) listenBeside(ctx context.Context, rdma *listener, network string) (net.Listener, error) {
	addr := rdma.inner.Addr()
	port := cmp.Or(f.Port, addr.Port())
	if port == addr.Port() {
		// Whether the TCP port of the same number can be had depends on the RDMA stack. The
		// embedded provider holds that port, and can share it. Kernel iWARP holds it and cannot
		// share it. InfiniBand and RoCE leave it free.
		tcp, err := rdma.inner.ID().ShareTCP(cmp.Or(f.Silence, defaultSilence))
		if !errors.Is(err, errors.ErrUnsupported) {
			return tcp, err
		}
		if fallback.OwnsTCPPort(rdma.loop.Provider(), rdma.inner) {
			return nil, errIWARPOwnsPort
		}
	}
	return new(net.ListenConfig).Listen(ctx, network, netip.AddrPortFrom(addr.Addr(), port).String())
}

// acceptTCP accepts TCP clients, and holds at most one that Accept has not yet asked for. It passes
// errors on too, so that the caller of Accept decides when to try again.
func (ln *fallbackListener) acceptTCP() {
	for {
		c, err := ln.tcp.Accept()
		select {
		case ln.tcpAccepts <- acceptResult{conn: c, err: err}:
		case <-ln.closed:
			if err == nil {
				discard(c)
			}
			return
		}
	}
}

func (ln *fallbackListener) Accept() (net.Conn, error) {
	// Without an RDMA listener these stay nil, and so are never ready.
	var rdmaBacklog <-chan *Conn
	var rdmaStopped <-chan struct{}
	if ln.rdma != nil {
		if err := ln.rdma.loop.MayWait(); err != nil {
			return nil, setupFailed("accept", err)
		}
		rdmaBacklog = ln.rdma.backlog
		rdmaStopped = ln.rdma.inner.Done()
	}
	for {
		select {
		case c := <-rdmaBacklog:
			ln.fallback.count(c)
			return c, nil
		case accepted := <-ln.tcpAccepts:
			if accepted.err != nil {
				return nil, accepted.err
			}
			ln.fallback.count(accepted.conn)
			return accepted.conn, nil
		case <-rdmaStopped:
			if err := ln.rdma.inner.Err(); !errors.Is(err, cmevents.ErrDeviceRemoved) {
				return nil, setupFailed("accept", err)
			}
			// A host that has lost its device goes on with TCP alone, like one that never had any.
			rdmaStopped = nil
		case <-ln.closed:
			return nil, &net.OpError{Op: "accept", Net: networkName, Addr: ln.Addr(), Err: net.ErrClosed}
		}
	}
}

func (ln *fallbackListener) Close() error {
	ln.closeOnce.Do(func() { close(ln.closed) })
	tcpErr := ln.tcp.Close()
	if ln.rdma != nil {
		if err := ln.rdma.Close(); err != nil {
			return err
		}
	}
	return tcpErr
}

func (ln *fallbackListener) Addr() net.Addr {
	if ln.rdma == nil {
		return ln.tcp.Addr()
	}
	return ln.rdma.Addr()
}
