package rdmanet_test

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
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

// freezeOnOpeningThenCount stops its process before it has answered its client's first frame.
func freezeOnOpeningThenCount() {
	l := must(loop.New(loop.Config{Inline: true}))
	ln := must(qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{
		OnOpen: func(*qpactor.Conn) {
			resumed := make(chan os.Signal, 1)
			signal.Notify(resumed, syscall.SIGCONT)
			must(0, syscall.Kill(os.Getpid(), syscall.SIGSTOP))
			<-resumed
		},
		OnClose: func(c *qpactor.Conn, _ error) { fmt.Println("read:", c.Stats().BytesReceived) },
	}))
	fmt.Println("listening on", ln.Addr())
	<-l.Done()
}

func freeze(t *testing.T, child *testenv.Child) {
	t.Helper()
	require.NoError(t, child.Process.Signal(syscall.SIGSTOP))
	awaitFrozen(t, child)
}

func awaitFrozen(t *testing.T, child *testenv.Child) {
	t.Helper()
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

func TestAProgramThatExitsAfterCloseOutwaitsAServerThatHasYetToSpeak(t *testing.T) {
	reader := testenv.Start(t, "freeze on opening, then count")
	writer := testenv.Start(t, "write a little, close and exit", reader.WaitFor("listening on"))
	awaitFrozen(t, reader)
	writer.WaitFor("closing")
	// A Close that does not wait has returned by then.
	time.Sleep(clientTimeout)
	require.NoError(t, reader.Process.Signal(syscall.SIGCONT))
	assert.Equal(t, strconv.Itoa(pausingSize), reader.WaitFor("read:"))
	assert.Zero(t, writer.Wait())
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
