package rdmanet_test

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

func TestConnMeetsTheNetContract(t *testing.T) {
	testenv.CheckLeaks(t)
	ln := listen(t, rdmanet.ListenConfig{})
	nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
		if c1, err = rdmanet.Dial("tcp", ln.Addr().String()); err != nil {
			return nil, nil, nil, err
		}
		if c2, err = ln.Accept(); err != nil {
			return nil, nil, nil, errors.Join(err, c1.Close())
		}
		return c1, c2, func() {
			closed := inBackground(c1.Close)
			_, _ = c2.Close(), closed()
		}, nil
	})
}

func TestHTTPStreamsBothWaysAtOnce(t *testing.T) {
	testenv.CheckLeaks(t)
	const size = 64 << 20
	uploaded := make(chan error, 1)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		assert.NoError(t, http.NewResponseController(w).EnableFullDuplex())
		read := inBackground(func() error { return readPattern(r.Body, size) })
		_, err := io.Copy(w, pattern(size))
		uploaded <- errors.Join(err, read())
	})}
	ln := listen(t, rdmanet.ListenConfig{})
	served := inBackground(func() error { return server.Serve(ln) })

	client := &http.Client{Transport: &http.Transport{DialContext: rdmanet.DialContext}, Timeout: 2 * testenv.Timeout()}
	defer client.CloseIdleConnections()
	response, err := client.Post("http://"+ln.Addr().String(), "application/octet-stream", pattern(size))
	require.NoError(t, err)
	defer response.Body.Close()
	assert.NoError(t, readPattern(response.Body, size))
	assert.NoError(t, <-uploaded)
	assert.NoError(t, server.Shutdown(testenv.Context(t)))
	assert.ErrorIs(t, served(), http.ErrServerClosed)
}

func TestTLSStreamsBothWaysAtOnce(t *testing.T) {
	testenv.CheckLeaks(t)
	const size = 64 << 20
	exchange := func(c *tls.Conn) error {
		read := inBackground(func() error { return readPattern(c, size) })
		_, err := io.Copy(c, pattern(size))
		return errors.Join(err, c.CloseWrite(), read(), c.Close())
	}
	clientConfig, serverConfig := tlsConfigs(t)
	client, server := pair(t, rdmanet.Dialer{})
	served := inBackground(func() error { return exchange(tls.Server(server, serverConfig)) })
	assert.NoError(t, exchange(tls.Client(client, clientConfig)))
	assert.NoError(t, served())
}

func BenchmarkStream(b *testing.B) {
	client, server := pair(b, rdmanet.Dialer{})
	drained := inBackground(func() error { _, err := io.Copy(io.Discard, server); return err })
	block := make([]byte, 64<<10)
	b.SetBytes(int64(len(block)))
	b.ReportAllocs()
	for b.Loop() {
		if _, err := client.Write(block); err != nil {
			b.Fatal(err)
		}
	}
	require.NoError(b, client.Close())
	require.NoError(b, drained())
}

func BenchmarkRoundTrip(b *testing.B) {
	client, server := pair(b, rdmanet.Dialer{})
	echoed := inBackground(func() error { _, err := io.Copy(server, server); return err })
	message := make([]byte, 64)
	b.ReportAllocs()
	for b.Loop() {
		_, err := client.Write(message)
		if err == nil {
			_, err = io.ReadFull(client, message)
		}
		if err != nil {
			b.Fatal(err)
		}
	}
	require.NoError(b, client.Close())
	require.NoError(b, echoed())
}
