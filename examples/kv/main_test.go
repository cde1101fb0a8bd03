package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func TestMain(m *testing.M) {
	testenv.Main(m, testenv.Role{Name: "kv", Main: main}, testenv.Role{Name: "holder", Main: holdLease})
}

// holdLease takes a lease on the key "big", and keeps it until it is killed.
func holdLease() {
	l, err := loop.New(loop.Config{})
	if err != nil {
		panic(err)
	}
	c, err := dial(context.Background(), l, os.Args[1])
	if err != nil {
		panic(err)
	}
	r, err := c.call(context.Background(), request{opcode: opGet, key: "big"})
	fmt.Println("leased", r.status == statusLeased, err)
	<-l.Done()
}

func startServer(t *testing.T, flags ...string) (server *testenv.Child, address string) {
	server = testenv.Start(t, "kv", append(flags, "-listen", testenv.ListenAddr())...)
	return server, server.WaitFor("listening")
}

func terminate(t *testing.T, server *testenv.Child) {
	require.NoError(t, server.Process.Signal(syscall.SIGTERM))
	assert.Zero(t, server.Wait())
	assert.Contains(t, server.Output(), "stopped keys=0 bytes=0 regions=0 ")
}

func connect(t *testing.T, address string) *client {
	l, err := loop.New(loop.Config{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, l.Close()) })
	c, err := dial(testenv.Context(t), l, address)
	require.NoError(t, err)
	return c
}

func call(t *testing.T, c *client, r request) reply {
	answer, err := c.call(testenv.Context(t), r)
	require.NoError(t, err)
	return answer
}

func awaitRegions(t *testing.T, c *client, want int) {
	require.EventuallyWithT(t, func(collect *assert.CollectT) {
		r, err := c.call(t.Context(), request{opcode: opStats})
		require.NoError(collect, err)
		assert.Contains(collect, string(r.body), fmt.Sprintf(" regions=%d ", want))
	}, testenv.Timeout(), 10*time.Millisecond)
}

func TestCommands(t *testing.T) {
	server, address := startServer(t)
	big, file := bytes.Repeat([]byte("0123456789abcdef"), maxValueSize/16), filepath.Join(t.TempDir(), "big")
	require.NoError(t, os.WriteFile(file, big, 0o600))
	client := testenv.Start(t, "kv", "-dial", address,
		"set", "colour", "red\n", "get", "colour", "load", "big", file, "get", "big", "delete", "colour", "stats", "get", "colour")
	assert.Equal(t, `"red\n" (SEND)`, `"red`+client.WaitFor(`"red`))
	assert.Equal(t, fmt.Sprintf("%x (READ)", sha256.Sum256(big)), client.WaitFor("1048576 bytes with SHA-256"))
	assert.Contains(t, client.WaitFor("keys=1 "), "regions=1 changes=3 clients=1 ")
	assert.Equal(t, 1, client.Wait())
	assert.Contains(t, client.Output(), "get: no such key")
	terminate(t, server)
}

func TestWatchersFollowChangesUntilTerminated(t *testing.T) {
	server, address := startServer(t)
	writer := connect(t, address)
	first := testenv.Start(t, "kv", "-dial", address, "watch", "colour")
	second := testenv.Start(t, "kv", "-dial", address, "watch", "colour")
	from := byCache
	if !testenv.Device(t).Info().Capabilities.Has(verbs.CapMulticast) {
		from = bySend
		assert.Contains(t, server.Output(), "clients will not cache")
		first.WaitFor("working without a cache")
	}
	for _, colour := range []string{"red", "blue"} {
		call(t, writer, request{opSet, "colour", []byte(colour)})
		first.WaitFor(fmt.Sprintf("%q (%s)", colour, from))
		second.WaitFor(fmt.Sprintf("%q (%s)", colour, from))
	}
	call(t, writer, request{opcode: opDelete, key: "colour"})
	first.WaitFor("no such key")

	require.NoError(t, first.Process.Signal(syscall.SIGTERM))
	assert.Zero(t, first.Wait())
	terminate(t, server)
	assert.Equal(t, 1, second.Wait())
	assert.Contains(t, second.Output(), errServerClosed.Error())
}

func TestLeasesOutliveChangesButNotClients(t *testing.T) {
	server, address := startServer(t)
	writer, reader := connect(t, address), connect(t, address)
	old, next := bytes.Repeat([]byte("o"), 3*maxSmallValueSize), bytes.Repeat([]byte("n"), 3*maxSmallValueSize)
	for regions, change := range []request{{opcode: opDelete, key: "big"}, {opSet, "big", next}} {
		call(t, writer, request{opSet, "big", old})
		lease := call(t, reader, request{opcode: opGet, key: "big"})
		call(t, writer, change)
		awaitRegions(t, writer, regions+1)
		data, err := reader.readLeased(testenv.Context(t), lease.body)
		require.NoError(t, err)
		assert.Equal(t, old, data)
		awaitRegions(t, writer, regions)
	}

	holder := testenv.Start(t, "holder", address)
	require.Equal(t, "true <nil>", holder.WaitFor("leased"))
	call(t, writer, request{opSet, "big", old})
	awaitRegions(t, writer, 2)
	require.NoError(t, holder.Process.Kill())
	awaitRegions(t, writer, 1)

	call(t, reader, request{opcode: opGet, key: "big"}) // A shutdown ends leases too.
	terminate(t, server)
}

func TestServerRefusesBadRequests(t *testing.T) {
	server, address := startServer(t, "-capacity", "1000")
	c, ctx := connect(t, address), testenv.Context(t)
	for want, r := range map[string]request{
		"no room for":   {opSet, "k", make([]byte, 1000)},
		"not 251 and 0": {opcode: opGet, key: strings.Repeat("k", maxKeySize+1)},
		"unknown op 99": {opcode: 99},
	} {
		_, err := c.call(ctx, r)
		assert.ErrorContains(t, err, want)
	}

	_, err := qpactor.Dial(ctx, c.conn.Loop(), address, qpactor.Config{PrivateData: []byte{version + 1}}, qpactor.Handler{})
	var rejection *cmevents.RejectError
	require.ErrorAs(t, err, &rejection)
	assert.Equal(t, "kv speaks only version 1", string(rejection.PrivateData))

	require.NoError(t, c.conn.Send([]byte{byte(opGet), 9, 'k'}))
	server.WaitFor(errMalformed.Error())
	terminate(t, server)
}

func TestCacheSurvivesLostAndLateNotices(t *testing.T) {
	var c cache
	has := func(key string) bool { _, ok := c.get(key); return ok }
	c.put("a", nil, 0)
	assert.False(t, has("a"), "no notice has come yet")

	c.onNotice(notice{change: 1})
	c.put("a", nil, 1)
	c.put("b", nil, 1)
	c.onNotice(notice{change: 2, key: "a"})
	assert.False(t, has("a"))
	assert.True(t, has("b"))
	c.put("a", nil, 1)
	assert.False(t, has("a"), "the reply was overtaken by its notice")

	c.lastNoticeAt = c.lastNoticeAt.Add(-maxSilence)
	assert.False(t, has("b"), "the server is silent")
	c.onNotice(notice{change: 2, key: "a"})
	assert.True(t, has("b"), "nothing was missed")
	c.onNotice(notice{change: 4, key: "a"})
	assert.False(t, has("b"), "a notice was lost")
}
