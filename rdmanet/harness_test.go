package rdmanet_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	seeded "math/rand/v2"
	"net"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func TestMain(m *testing.M) {
	testenv.Main(m,
		testenv.Role{Name: "write, close and exit", Main: func() { writeAndClose(farewellSize) }},
		testenv.Role{Name: "write a little, close and exit", Main: func() { writeAndClose(pausingSize) }},
		testenv.Role{Name: "write a lot, close and exit", Main: func() { writeAndClose(1000 << 10) }},
		testenv.Role{Name: "write when told, close and exit", Main: func() {
			told := make(chan os.Signal, 1)
			signal.Notify(told, syscall.SIGUSR1)
			c := dialAndWrite(0)
			fmt.Println("connected")
			<-told
			for range 3 {
				must(c.Write(make([]byte, 1000)))
			}
			must(0, c.Close())
		}},
		testenv.Role{Name: "write, close with a byte unread and exit", Main: func() {
			c := dialAndWrite(farewellSize).(*rdmanet.Conn)
			for c.Stats().BytesReceived == 0 {
				time.Sleep(time.Millisecond)
			}
			must(0, c.Close())
		}},
		testenv.Role{Name: "read to the end", Main: readToTheEnd},
		testenv.Role{Name: "freeze on opening, then count", Main: freezeOnOpeningThenCount},
		testenv.Role{Name: "serve HTTP", Main: serveHTTP},
		testenv.Role{Name: "hold idle connections", Main: holdIdleConns},
		testenv.Role{Name: "write and hang", Main: func() {
			defer dialAndWrite(100).Close()
			time.Sleep(testenv.Timeout())
		}},
	)
}

const (
	farewellSize = 2<<20 + 1
	// pausingSize is enough to pause a peer that does not read, and little enough to fit its window.
	pausingSize = 320 << 10
)

func writeAndClose(size int64) {
	c := dialAndWrite(size)
	fmt.Println("closing")
	must(0, c.Close())
}

func dialAndWrite(size int64) net.Conn {
	c, err := rdmanet.Dial("rdma", os.Args[1])
	if err == nil {
		_, err = io.Copy(c, pattern(size))
	}
	if err != nil {
		panic(err)
	}
	return c
}

// period is a prime, so that bytes which are lost, repeated or moved by whole buffers show.
const period = 65521

var patternBytes = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = seeded.NewChaCha8([32]byte{}).Read(b)
	return b
})

type patternReader struct{ at int }

func (r *patternReader) Read(p []byte) (int, error) {
	n := copy(p, patternBytes()[r.at:])
	r.at = (r.at + n) % period
	return n, nil
}

func pattern(size int64) io.Reader { return io.LimitReader(&patternReader{}, size) }

// readPattern fails unless r gives exactly pattern(size), and then EOF.
func readPattern(r io.Reader, size int64) error {
	buf := make([]byte, period)
	for total := int64(0); ; {
		want := patternBytes()[total%period:]
		n, err := r.Read(buf[:len(want)])
		if string(buf[:n]) != string(want[:n]) {
			return fmt.Errorf("wrong bytes after %d", total)
		}
		if total += int64(n); err == io.EOF && total == size {
			return nil
		} else if err != nil {
			return fmt.Errorf("after %d of %d bytes: %w", total, size, err)
		}
	}
}

func listen(t testing.TB, config rdmanet.ListenConfig) net.Listener {
	ln, err := config.Listen(t.Context(), "tcp", testenv.ListenAddr())
	require.NoError(t, err)
	t.Cleanup(func() { _ = ln.Close() })
	return ln
}

// own bounds c's calls, and closes it with the test.
func own(t testing.TB, c net.Conn, err error) *rdmanet.Conn {
	t.Helper()
	require.NoError(t, err)
	require.NoError(t, c.SetDeadline(time.Now().Add(2*testenv.Timeout())))
	// Ends that close together never linger for each other.
	var closing sync.WaitGroup
	closing.Go(func() {
		<-t.Context().Done()
		_ = c.Close()
	})
	t.Cleanup(closing.Wait)
	return c.(*rdmanet.Conn)
}

func dial(t testing.TB, dialer rdmanet.Dialer, ln net.Listener) *rdmanet.Conn {
	t.Helper()
	c, err := dialer.DialContext(testenv.Context(t), "tcp", ln.Addr().String())
	return own(t, c, err)
}

func accept(t testing.TB, ln net.Listener) *rdmanet.Conn {
	t.Helper()
	watchdog := time.AfterFunc(testenv.Timeout(), func() { _ = ln.Close() })
	defer watchdog.Stop()
	c, err := ln.Accept()
	return own(t, c, err)
}

func pair(t testing.TB, dialer rdmanet.Dialer) (client, server *rdmanet.Conn) {
	t.Helper()
	ln := listen(t, rdmanet.ListenConfig{})
	return dial(t, dialer, ln), accept(t, ln)
}

// inBackground starts f, and returns a func that waits for its result.
func inBackground(f func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error { return <-result }
}

func tlsConfigs(t testing.TB) (client, server *tls.Config) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{DNSNames: []string{"server.test"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	require.NoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	roots := x509.NewCertPool()
	roots.AddCert(certificate)
	return &tls.Config{RootCAs: roots, ServerName: "server.test"},
		&tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}}
}
