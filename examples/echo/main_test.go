package main

import (
	"bytes"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestMain(m *testing.M) { testenv.Main(m, testenv.Role{Name: "echo", Main: main}) }

func TestRunsBothSidesWithNoArguments(t *testing.T) {
	both := testenv.Start(t, "echo")
	require.Zero(t, both.Wait())
	assert.Regexp(t, `^provider  `+string(testenv.ProviderName())+` .*\nserver .*\nechoes    4 × 1000 of 1024 bytes, all correct\n`+
		`rate      [1-9].*\nlatency   p50 [1-9].*\n$`, both.Output())
}

func TestServesUntilInterrupted(t *testing.T) {
	for name, flags := range map[string][]string{
		"managed, large": {"-size", "100000"},
		"raw, inline":    {"-raw", "-inline", "-size", "5000"},
	} {
		t.Run(name, func(t *testing.T) {
			server := testenv.Start(t, "echo", append(flags, "-listen", testenv.ListenAddr())...)
			client := testenv.Start(t, "echo", append(flags, "-dial", server.WaitFor("listening"), "-conns", "3", "-count", "5")...)
			assert.Zero(t, client.Wait())
			assert.Contains(t, client.Output(), "3 × 5 of "+flags[len(flags)-1]+" bytes, all correct")
			require.NoError(t, server.Process.Signal(syscall.SIGINT))
			assert.Zero(t, server.Wait())
		})
	}
}

func TestClientCatchesABadServer(t *testing.T) {
	l, err := loop.New(loop.Config{})
	require.NoError(t, err)
	defer l.Close()
	for want, reply := range map[string]func(*qpactor.Conn, []byte){
		"echo 3 is not what was sent": func(c *qpactor.Conn, data []byte) {
			data[len(data)-1] ^= 1
			_ = c.Send(data)
		},
		"the server closed the connection after 2 of 5 echoes": func(c *qpactor.Conn, _ []byte) { _ = c.Close() },
	} {
		listener, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{
			OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
				seen := qpactor.State[int](c)
				*seen++
				if *seen < 3 {
					echo.OnMessage(c, m)
				} else {
					reply(c, bytes.Clone(m.Data))
				}
			},
		})
		require.NoError(t, err)
		client := testenv.Start(t, "echo", "-dial", listener.Addr().String(), "-count", "5")
		assert.Equal(t, 1, client.Wait())
		assert.Contains(t, client.Output(), want)
		assert.NotContains(t, client.Output(), "correct")
	}
}

func TestClientGivesUpOnAMissingEcho(t *testing.T) {
	l, err := loop.New(loop.Config{})
	require.NoError(t, err)
	defer l.Close()
	listener, err := qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{})
	require.NoError(t, err)
	client := testenv.Start(t, "echo", "-dial", listener.Addr().String(), "-conns", "1", "-timeout", "100ms")
	assert.Equal(t, 1, client.Wait())
	assert.Contains(t, client.Output(), "echo 1 did not come within 100ms")
}

func TestRefusesBadFlags(t *testing.T) {
	for want, flags := range map[string][]string{
		"give -listen or -dial": {"-listen", testenv.ListenAddr(), "-dial", testenv.ClosedAddr(t).String()},
		"must be at least 1":    {"-conns", "0"},
		"-size must be":         {"-size", "-1"},
	} {
		child := testenv.Start(t, "echo", flags...)
		assert.Equal(t, 2, child.Wait())
		assert.Contains(t, child.Output(), want)
	}
}
