package rdmanet_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/rdmanet"
)

const (
	// lingering is what a Close that waits for its peer takes on default settings. The tests tell that from not waiting.
	lingering     = 3 * time.Second
	clientTimeout = 200 * time.Millisecond
	idleConns     = 5
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newHTTPClient(timeout time.Duration) *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: rdmanet.DialContext}, Timeout: timeout}
}

func get(client *http.Client, address string) error {
	response, err := client.Get("http://" + address)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(io.Discard, response.Body)
	return err
}

func listenAndAnnounce() net.Listener {
	ln := must(rdmanet.Listen("tcp", testenv.ListenAddr()))
	fmt.Println("listening on", ln.Addr())
	return ln
}

func serveHTTP() { panic(http.Serve(listenAndAnnounce(), http.NotFoundHandler())) }

func holdIdleConns() {
	for range idleConns {
		if err := get(newHTTPClient(0), os.Args[1]); err != nil {
			panic(err)
		}
	}
	fmt.Println("idle")
	time.Sleep(testenv.Timeout())
}

func readToTheEnd() {
	c := must(listenAndAnnounce().Accept())
	fmt.Println("accepted")
	fmt.Println("read:", len(must(io.ReadAll(c))))
}

func freeze(t *testing.T, child *testenv.Child) {
	t.Helper()
	require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
	testenv.Eventually(t, func() bool {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", child.Process.Pid))
		return bytes.Contains(stat, []byte(") T "))
	})
}

func TestAnHTTPTimeoutDoesNotWaitForAFrozenServer(t *testing.T) {
	server := testenv.Start(t, "serve HTTP")
	address, client := server.WaitFor("listening on"), newHTTPClient(0)
	require.NoError(t, get(client, address))
	freeze(t, server)

	client.Timeout = clientTimeout
	start := time.Now()
	assert.True(t, os.IsTimeout(get(client, address)))
	assert.Less(t, time.Since(start), lingering)
}

func TestAnHTTPTimeoutDoesNotWaitForAnUploadThatItCutsOff(t *testing.T) {
	reading := make(chan struct{})
	server := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			<-reading
		}
	})}
	ln := listen(t, rdmanet.ListenConfig{})
	served := inBackground(func() error { return server.Serve(ln) })
	client := newHTTPClient(0)
	require.NoError(t, get(client, ln.Addr().String()))

	// The guest needs longer to fill the buffers.
	client.Timeout = time.Duration(testenv.Scale(2, 10)) * clientTimeout
	body := bytes.NewReader(make([]byte, 16<<20))
	start := time.Now()
	_, err := client.Post("http://"+ln.Addr().String(), "application/octet-stream", body) //nolint:bodyclose // There is no response.
	assert.True(t, os.IsTimeout(err), err)
	assert.Less(t, time.Since(start), client.Timeout+lingering)

	close(reading)
	assert.NoError(t, server.Close())
	assert.ErrorIs(t, served(), http.ErrServerClosed)
}

func TestAnHTTPShutdownDoesNotWaitForAFrozenClient(t *testing.T) {
	server, ln := &http.Server{Handler: http.NotFoundHandler()}, listen(t, rdmanet.ListenConfig{})
	served := inBackground(func() error { return server.Serve(ln) })
	client := testenv.Start(t, "hold idle connections", ln.Addr().String())
	client.WaitFor("idle")
	freeze(t, client)

	start := time.Now()
	assert.NoError(t, server.Shutdown(testenv.Context(t)))
	assert.Less(t, time.Since(start), lingering)
	assert.ErrorIs(t, served(), http.ErrServerClosed)
}

func TestCloseDoesNotWaitAfterAWriteThatTimedOut(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{})
	result := stall(t, client, server)
	require.NoError(t, client.SetWriteDeadline(time.Now()))
	accepted, _ := result()

	start := time.Now()
	assertOpError(t, client.Close(), "close", rdmanet.ErrUndelivered)
	assert.Less(t, time.Since(start), lingering)
	assert.NoError(t, readPattern(server, accepted), "delivery goes on in the background")
}

func TestCloseDoesNotWaitForAPeerThatHasEverythingButRests(t *testing.T) {
	client, server := pair(t, rdmanet.Dialer{})
	_, err := io.Copy(client, pattern(pausingSize))
	require.NoError(t, err)
	start := time.Now()
	assert.NoError(t, client.Close())
	assert.Less(t, time.Since(start), lingering)
	assert.NoError(t, readPattern(server, pausingSize))
}

func TestAFrozenPeerLaterReadsAllThatAProgramWroteBeforeItExited(t *testing.T) {
	reader := testenv.Start(t, "read to the end")
	writer := testenv.Start(t, "write when told, close and exit", reader.WaitFor("listening on"))
	reader.WaitFor("accepted")
	writer.WaitFor("connected")
	freeze(t, reader)
	require.NoError(t, writer.Process.Signal(syscall.SIGUSR1))
	require.Zero(t, writer.Wait())
	require.NoError(t, reader.Process.Signal(syscall.SIGCONT))
	assert.Equal(t, "3000", reader.WaitFor("read:"))
}

func TestAProgramThatExitsAfterCloseOutwaitsAReaderThatStartsLate(t *testing.T) {
	ln := listen(t, rdmanet.ListenConfig{})
	child := testenv.Start(t, "write a lot, close and exit", ln.Addr().String())
	server := accept(t, ln)
	child.WaitFor("closing")
	time.Sleep(time.Second)
	assert.NoError(t, readPattern(server, 1000<<10))
	assert.Zero(t, child.Wait())
}
