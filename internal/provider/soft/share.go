//go:build linux

package soft

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// requestStart is how every MPA request begins.
	requestStart = "MPA ID Req Frame"
	// maxUnsorted bounds the clients of a shared port that have yet to speak or to be accepted.
	maxUnsorted = 4096
)

// sharedPort accepts in place of an RC listener. It gives that the clients that speak iWARP, and keeps the others.
type sharedPort struct {
	net.Listener
	owner   *listener
	silence time.Duration
	open    context.Context
	end     context.CancelFunc
	others  chan tcpClient
}

type tcpClient struct {
	conn net.Conn
	err  error
}

// ShareTCP returns a listener for the clients of the id's port that do not
// begin with an MPA request within silence. Closing it stops iWARP's accepts too.
func (i *id) ShareTCP(silence time.Duration) (net.Listener, error) {
	p := &sharedPort{silence: silence, others: make(chan tcpClient)}
	err := i.locked(func() error {
		if i.state != listening || !i.reliable() {
			return invalid("only an RC id that listens has a TCP port to share")
		}
		p.owner = i.listener
		fd, err := duplicate(p.owner.fd)
		if err != nil {
			return err
		}
		file := os.NewFile(uintptr(fd), "shared port")
		defer file.Close()
		if p.Listener, err = net.FileListener(file); err == nil {
			i.pump.forget(p.owner.fd)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	p.open, p.end = context.WithCancel(context.Background())
	go p.run()
	return p, nil
}

func duplicate(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }

func (p *sharedPort) run() {
	places := make(chan struct{}, maxUnsorted)
	for p.open.Err() == nil {
		places <- struct{}{}
		conn, err := p.Listener.Accept()
		if err != nil {
			p.offer(tcpClient{err: err})
			<-places
			continue
		}
		go func() {
			p.sort(conn.(*net.TCPConn))
			<-places
		}()
	}
}

func (p *sharedPort) offer(client tcpClient) bool {
	select {
	case p.others <- client:
		return true
	case <-p.open.Done():
		return false
	}
}

func (p *sharedPort) sort(conn *net.TCPConn) {
	stop := context.AfterFunc(p.open, func() { _ = conn.Close() })
	speaksIWARP := p.beginsWithRequest(conn)
	if !stop() {
		return
	}
	if speaksIWARP {
		p.giveBack(conn)
	} else if p.offer(tcpClient{conn: conn}) {
		return
	}
	_ = conn.Close() // Nothing was written to it.
}

// beginsWithRequest consumes nothing. It leaves a socket's errors for its reader to meet.
func (p *sharedPort) beginsWithRequest(conn *net.TCPConn) bool {
	raw, err := conn.SyscallConn()
	if err != nil || conn.SetReadDeadline(time.Now().Add(p.silence)) != nil {
		return false
	}
	var first [len(requestStart)]byte
	var n int
	peek := func(fd uintptr) (decided bool) {
		got, errno := rawRecv(int(fd), first[:], unix.MSG_PEEK)
		if transient(errno) {
			return false
		}
		n = got
		return n == 0 || n == len(first) || !bytes.HasPrefix([]byte(requestStart), first[:n])
	}
	if errors.Is(raw.Read(peek), os.ErrDeadlineExceeded) {
		// It may be this process that was slow.
		_ = raw.Control(func(fd uintptr) { peek(fd) })
	}
	_ = conn.SetReadDeadline(time.Time{})
	return string(first[:n]) == requestStart
}

// giveBack hands a copy of the socket to the RC listener. If that fails, the client sees a hang-up.
func (p *sharedPort) giveBack(conn *net.TCPConn) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return
	}
	adopt := func(socket uintptr) {
		_ = p.owner.id.locked(func() error {
			peer, err := unix.Getpeername(int(socket))
			if err != nil {
				return err
			}
			fd, err := duplicate(int(socket))
			if err != nil {
				return err
			}
			child := p.owner.newChild(localAddrOf(fd), addrPort(peer))
			child.fd = fd
			p.owner.awaitRequest(child)
			return nil
		})
	}
	_ = raw.Control(adopt)
}

func (p *sharedPort) Accept() (net.Conn, error) {
	select {
	case client := <-p.others:
		return client.conn, client.err
	case <-p.open.Done():
		return nil, &net.OpError{Op: "accept", Net: "tcp", Addr: p.Addr(), Err: net.ErrClosed}
	}
}

func (p *sharedPort) Close() error {
	p.end()
	return p.Listener.Close()
}
