package rpc_test

import (
	"bytes"
	"errors"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/faulty"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/rpc"
)

func deviceMemory(t *testing.T, size int, rights qpactor.Rights, l *loop.Loop) (*rig.GPU, *qpactor.Region) {
	gpu := rig.NewGPU(t, size)
	region, err := qpactor.RegisterDevice(gpu.ByAddress(), rights, l)
	if errors.Is(err, errors.ErrUnsupported) {
		t.Skip(err)
	}
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, region.Close())
		testenv.Receive(t, region.Done())
	})
	return gpu, region
}

func TestDeviceMemoryIsOfferedAndServedAtEverySize(t *testing.T) {
	for name, config := range map[string]rpc.ClientConfig{
		"own keys": {}, "rails": {Rails: 2}, "the region's key": {ShareRegionKeys: true},
	} {
		t.Run(name, func(t *testing.T) {
			l := rig.NewLoop(t, loop.Config{})
			server := serve(t, l, rpc.ServerConfig{})
			client := connect(t, l, config, server.address)
			for _, s := range append([]shape{{"a byte", 1, 1}, {"a short tail", 1, 2<<20 + 3}}, shapes...) {
				ours, offered := deviceMemory(t, s.span(), readWrite, l)
				theirs, store := deviceMemory(t, s.offered(), 0, l)
				theirs.Hide(t)
				if config.ShareRegionKeys {
					// Hidden pages cannot be pinned again, as a key of the call's own would need.
					ours.Hide(t)
				}
				copy(ours.Bytes, testenv.Pattern(1, s.span()))
				call, result := hold(testenv.Context(t), t, client, server, rpc.Request{Offer: s.of(offered.Buffer(0, s.span()))})
				whole := store.Buffer(0, s.offered())
				require.NoError(t, call.ReadOffer(0, whole))
				require.True(t, bytes.Equal(s.gather(ours.Bytes), theirs.Bytes), s.name)

				copy(theirs.Bytes, testenv.Pattern(2, s.offered()))
				require.NoError(t, call.WriteOffer(0, whole))
				inReply := min(s.offered(), 70<<10)
				require.NoError(t, call.ReplyParts([]qpactor.Buffer{whole.Slice(0, inReply)}, nil))
				got := testenv.Receive(t, result)
				require.NoError(t, got.err)
				assert.True(t, bytes.Equal(theirs.Bytes, s.gather(ours.Bytes)), s.name)
				assert.True(t, bytes.Equal(theirs.Bytes[:inReply], got.reply), s.name)
			}
		})
	}
}

func TestAnOfferOfDeviceMemoryThatGetsNoKeyFailsAndSaysWhy(t *testing.T) {
	client, _, l := pair(t, rpc.ServerConfig{})
	gpu, region := deviceMemory(t, 4096, 0, l)
	gpu.Hide(t)
	_, err := client.Do(testenv.Context(t), rpc.Request{Method: opEcho, Offer: []qpactor.Buffer{region.Buffer(0, 8)}})
	assertFailed(t, err, syscall.EFAULT, false)
	assert.ErrorContains(t, err, "cannot be copied")
}

func TestAnOfferThatGetsNoKeyIsCopiedAndCounted(t *testing.T) {
	const size = 96 << 10
	stack, name := rig.Faulty(t, faulty.Config{})
	server := serve(t, rig.NewLoop(t, loop.Config{}), rpc.ServerConfig{})
	client := connect(t, rig.NewLoop(t, loop.Config{Provider: name}), rpc.ClientConfig{}, server.address)
	withBulkConn(t, client)
	request := rpc.Request{Method: opEcho, Offer: []qpactor.Buffer{qpactor.Bytes(make([]byte, size))}}
	must(client.Do(testenv.Context(t), request))
	assert.Zero(t, client.Stats().CopiedBytes)
	stack.FailNth(faulty.Register, 1, syscall.EIO)
	must(client.Do(testenv.Context(t), request))
	assert.EqualValues(t, size, client.Stats().CopiedBytes)
}
