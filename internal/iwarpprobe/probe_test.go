package iwarpprobe_test

import (
	"context"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/iwarpprobe"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// startProbe returns the server's end of a probe, whose request it has read, and the probe's verdict.
func startProbe(ctx context.Context, t *testing.T) (server net.Conn, request []byte, verdict <-chan error) {
	ln, err := net.Listen("tcp", testenv.ListenAddr())
	require.NoError(t, err)
	defer ln.Close()
	result := make(chan error, 1)
	go func() {
		_, err := iwarpprobe.Run(ctx, net.Dialer{}, "tcp", ln.Addr().String())
		result <- err
	}()
	server, err = ln.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	request = make([]byte, 22)
	_, err = io.ReadFull(server, request)
	require.NoError(t, err)
	return server, request, result
}

func TestOnlyAnAnswerInAnotherProtocolFailsAProbe(t *testing.T) {
	for answer, want := range map[string]error{
		"": nil, "MPA ID Rep Frame\x20\x01\x00\x00": nil,
		"HTTP/1.1 400 Bad Request\r\n": iwarpprobe.ErrNotIWARP, "MPA!": iwarpprobe.ErrNotIWARP,
	} {
		server, request, verdict := startProbe(t.Context(), t)
		assert.EqualValues(t, 3, request[17], "NICs hand a request of any known revision to their application")
		_, err := io.WriteString(server, answer)
		require.NoError(t, err)
		require.NoError(t, server.Close())
		assert.ErrorIs(t, testenv.Receive(t, verdict), want, "%q", answer)
	}
}

func TestAProbeThatIsGivenUpReturnsAtOnceAndHangsUpLater(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	server, _, verdict := startProbe(ctx, t)
	// The probe's own time starts after this.
	require.NoError(t, server.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
	cancel()
	_, err := server.Read(make([]byte, 1))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.ErrorIs(t, testenv.Receive(t, verdict), context.Canceled)

	require.NoError(t, server.SetReadDeadline(time.Now().Add(testenv.Timeout())))
	_, err = server.Read(make([]byte, 1))
	assert.ErrorIs(t, err, io.EOF)
}

func TestAListenerNeitherSeesNorCountsAProbe(t *testing.T) {
	if testenv.Device(t).Info().Transport != verbs.TransportIWARP {
		t.Skip("only iWARP listens on TCP")
	}
	l := rig.NewLoop(t, loop.Config{})
	address := rig.Listen(t, l, qpactor.Config{}, qpactor.Handler{})
	reached, err := iwarpprobe.Run(testenv.Context(t), net.Dialer{}, "tcp", address)
	require.NoError(t, err)
	rig.Dial(t, l, reached, qpactor.Config{}, qpactor.Handler{})
	assert.Zero(t, l.Stats().Refused)
	assert.Zero(t, l.Stats().DroppedHandshakes)
}
