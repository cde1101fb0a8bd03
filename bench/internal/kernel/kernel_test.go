package kernel

import (
	"context"
	"encoding/json"
	"net"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
)

func TestEchoBuildsAndChecksItsArguments(t *testing.T) {
	program, err := Build(t.Context(), t.TempDir())
	require.NoError(t, err)
	client := child.Command(t.Context(), nil, program, "client", "rc", "127.0.0.1", firstPort, small, 1, 17, 0, 1)
	output, err := client.CombinedOutput()
	require.ErrorAs(t, err, new(*exec.ExitError))
	assert.Contains(t, string(output), "1 to 16 messages in flight")
}

func TestAgentStartsOnlyItsOwnServers(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error)
	go func() { served <- Agent{Host: "127.0.0.1"}.Serve(ctx, listener) }()

	for complaint, request := range map[string]startRequest{
		"different versions": {Version: protocolVersion + 1},
		"message size":       {Version: protocolVersion, Server: server{Program: cEcho, Size: large + 1}},
		"there is no server": {Version: protocolVersion, Server: server{Program: "true", Size: small}},
	} {
		conn, err := net.Dial("tcp", listener.Addr().String())
		require.NoError(t, err)
		_, err = (&session{conn: conn, replies: json.NewDecoder(conn)}).ask(request)
		assert.ErrorContains(t, err, complaint)
		require.NoError(t, conn.Close())
	}
	cancel()
	assert.ErrorIs(t, <-served, context.Canceled)
}
