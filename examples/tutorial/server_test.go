package main

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/rdmatest"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func TestAFullQueueHoldsBackItsProducer(t *testing.T) {
	fabric, err := rdmatest.New(rdmatest.Config{})
	require.NoError(t, err)
	defer fabric.Close()
	server, err := newServer(1)
	require.NoError(t, err)
	defer server.Close()
	listener, err := server.Listen(fabric.Loop(), fabric.ListenAddr())
	require.NoError(t, err)
	client, err := rpc.NewClient(fabric.Loop(), rpc.ClientConfig{}, listener.Addr().String())
	require.NoError(t, err)
	defer client.Close()

	_, err = client.Call(t.Context(), methodPut, nil)
	require.ErrorIs(t, err, errEmptyJob)
	_, err = client.Call(t.Context(), methodPut, []byte("first"))
	require.NoError(t, err)

	// The queue is full, so this call waits until its deadline.
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err = client.Call(ctx, methodPut, []byte("second"))
	require.ErrorIs(t, err, context.DeadlineExceeded)

	job, err := client.Call(t.Context(), methodTake, nil)
	require.NoError(t, err)
	require.Equal(t, "first", string(job))
}
