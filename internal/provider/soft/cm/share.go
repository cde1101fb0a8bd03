//go:build linux

package cm

import (
	"context"
	"errors"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// maxUnsorted bounds the clients of a shared port that have yet to speak, or to be accepted.
const maxUnsorted = 4096

// sharedPort accepts TCP connections in place of an RC listener. It passes the clients that speak
// iWARP on to that listener, and gives the others to its own Accept. Its methods are called without
// the manager's lock.
type sharedPort struct {
	net.Listener
	rcListener *listener
	// silence is how long a client may say nothing before it counts as plain TCP.
	silence time.Duration
	// ctx ends when the port is closed.
	ctx    context.Context
	cancel context.CancelFunc
	plain  chan acceptResult
}

type acceptResult struct {
	conn net.Conn
	err  error
}

// ShareTCP returns a listener for the clients of the id's port that do not begin with an MPA
// request within silence. Closing that listener stops iWARP's accepts too.
func (i *id) ShareTCP(silence time.Duration) (net.Listener, error) {
	p := &sharedPort{silence: silence, plain: make(chan acceptResult)}
	if err := i.whileOpen(func() error { return p.takeOver(i) }); err != nil {
		return nil, err
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	go p.run()
	return p, nil
}

// takeOver makes p accept from i's socket, and stops i from doing so. Unlike p's other methods, it
// needs the manager's lock.
func (p *sharedPort) takeOver(i *id) error {
	if i.state != listening || !i.reliable() {
		return errs.Invalid("only an RC id that listens has a TCP port to share")
	}
	p.rcListener = i.listener
	fd, err := duplicate(i.listener.fd)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "shared port")
	defer file.Close()
	p.Listener, err = net.FileListener(file)
	if err != nil {
		return err
	}
	i.pump.Forget(i.listener.fd)
	return nil
}

func duplicate(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }

func (p *sharedPort) run() {
	// unsorted is a semaphore. It counts the clients that have not yet been passed on.
	unsorted := make(chan struct{}, maxUnsorted)
	for p.ctx.Err() == nil {
		unsorted <- struct{}{}
		conn, err := p.Listener.Accept()
		if err != nil {
			p.offer(acceptResult{err: err})
			<-unsorted
			continue
		}
		go func() {
			p.sort(conn.(*net.TCPConn))
			<-unsorted
		}()
	}
}

// offer waits until Accept has taken result. It reports false if the port closes first.
func (p *sharedPort) offer(result acceptResult) bool {
	select {
	case p.plain <- result:
		return true
	case <-p.ctx.Done():
		return false
	}
}

// sort passes conn to the listener whose protocol it speaks.
func (p *sharedPort) sort(conn *net.TCPConn) {
	stopClosing := context.AfterFunc(p.ctx, func() { _ = conn.Close() })
	speaksIWARP := p.beginsWithRequest(conn)
	if stillOpen := stopClosing(); !stillOpen {
		return
	}
	if speaksIWARP {
		p.passToRC(conn)
	} else if taken := p.offer(acceptResult{conn: conn}); taken {
		return
	}
	// Either the RC listener has a duplicate of the socket, or nobody wants the client.
	_ = conn.Close() // Nothing was written to it.
}

// beginsWithRequest reports whether conn's first bytes are those of an MPA request. It consumes
// nothing, and leaves a socket's errors for its reader to meet.
func (p *sharedPort) beginsWithRequest(conn *net.TCPConn) bool {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	if err := conn.SetReadDeadline(time.Now().Add(p.silence)); err != nil {
		return false
	}
	var start string
	peek := func(fd uintptr) (decided bool) {
		var buffer [len(iwarp.RequestKey)]byte
		n, errno := sock.Recv(int(fd), buffer[:], unix.MSG_PEEK)
		if sock.Transient(errno) {
			return false
		}
		start = string(buffer[:n])
		return n == 0 || n == len(buffer) || start != iwarp.RequestKey[:n]
	}
	if err := raw.Read(peek); errors.Is(err, os.ErrDeadlineExceeded) {
		// This process may have been the slow one, so the socket gets a last look.
		_ = raw.Control(func(fd uintptr) { peek(fd) })
	}
	_ = conn.SetReadDeadline(time.Time{})
	return start == iwarp.RequestKey
}

// passToRC gives a duplicate of conn's socket to the RC listener. If that fails, the client sees a
// hang-up.
func (p *sharedPort) passToRC(conn *net.TCPConn) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(socket uintptr) {
		_ = p.rcListener.owner.whileOpen(func() error {
			peer, err := unix.Getpeername(int(socket))
			if err != nil {
				return err
			}
			fd, err := duplicate(int(socket))
			if err != nil {
				return err
			}
			p.rcListener.addHalfOpen(fd, sock.AddrPort(peer))
			return nil
		})
	})
}

// Accept returns the next client that does not speak iWARP.
func (p *sharedPort) Accept() (net.Conn, error) {
	select {
	case result := <-p.plain:
		return result.conn, result.err
	case <-p.ctx.Done():
		return nil, &net.OpError{Op: "accept", Net: "tcp", Addr: p.Addr(), Err: net.ErrClosed}
	}
}

func (p *sharedPort) Close() error {
	p.cancel()
	return p.Listener.Close()
}
