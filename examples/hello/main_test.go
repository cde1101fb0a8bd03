package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "hello", Main: main}) }

func TestOneMessageEachWay(t *testing.T) {
	server := testenv.Start(t, "hello", "-listen", testenv.ListenAddr())
	address := server.WaitFor("listening on")
	client := testenv.Start(t, "hello", "-dial", address)
	assert.Zero(t, client.Wait())
	assert.Zero(t, server.Wait())
	assert.Equal(t, address+` says "hello, client"`+"\n", client.Output())
	assert.Equal(t, `"hello, server"`, server.WaitFor("says"))
}

func TestServerFailsIfTheClientSaysNothing(t *testing.T) {
	l, err := loop.New(loop.Config{})
	require.NoError(t, err)
	defer l.Close()
	server := testenv.Start(t, "hello", "-listen", testenv.ListenAddr())
	c, err := qpactor.Dial(testenv.Context(t), l, server.WaitFor("listening on"), config, qpactor.Handler{})
	require.NoError(t, err)
	require.NoError(t, c.Close())
	assert.Equal(t, 1, server.Wait())
}

func TestClientFailsAtAClosedPort(t *testing.T) {
	client := testenv.Start(t, "hello", "-dial", testenv.ClosedAddr(t).String())
	assert.Equal(t, 1, client.Wait())
	assert.Contains(t, client.Output(), "nobody listens there")
}
