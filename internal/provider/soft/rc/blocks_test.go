//go:build linux

package rc_test

import (
	"math"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

func blockList(blocks ...provider.SGE) []byte {
	list := make(iwarp.BlockList, iwarp.BlockListSize(len(blocks)))
	list.Encode(blocks)
	return list
}

// clientOfVersion connects a peer that offers that version of the extensions.
func clientOfVersion(t *testing.T, server *softtest.End, version uint8) *softtest.Peer {
	request := softtest.SiwRequest()
	request.Extension = version
	request.CRC = true
	p, reply := softtest.ForeignClient(t, server, request, softtest.Generous())
	require.Equal(t, version, reply.Extension)
	return p
}

func TestBlocksMayLieInSeveralRegions(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	other := softtest.Own(server.PD.Register(server.Mem[64:128], softtest.AllAccess))(t).RKey()
	list := blockList(server.SGE(9, 2), provider.SGE{Addr: server.Addr(125), Length: 3, LKey: other}, server.SGE(1, 1))
	p := clientOfVersion(t, server, iwarp.ExtensionBlocks)
	p.Write(softtest.Untagged(iwarp.OpWriteBlocks, 1, slices.Concat(list, []byte("abcdef"))))
	p.Write(softtest.Untagged(iwarp.OpReadBlocks, 2, list))
	assert.Equal(t, "abcdef", string(p.Segment(iwarp.OpReadResponse).Payload))
	require.NoError(t, server.QP.Close())
	assert.Equal(t, "abcdef", string(slices.Concat(server.Mem[9:11], server.Mem[125:128], server.Mem[1:2])))
}

func TestABadListOfBlocksEndsTheConnection(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	key := softtest.Own(server.PD.Register(server.Mem[64:128], softtest.AllAccess))(t).RKey()
	private := softtest.Own(server.PD.Register(server.Mem[64:128], provider.AccessLocalWrite))(t).RKey()
	good := provider.SGE{Addr: server.Addr(64), Length: 1, LKey: key}
	beyond := provider.SGE{Addr: server.Addr(127), Length: 2, LKey: key}
	closed := provider.SGE{Addr: server.Addr(64), Length: 2, LKey: private}
	huge := provider.SGE{Addr: server.Addr(64), Length: math.MaxUint32, LKey: key}
	read := func(payload []byte) []byte { return softtest.Untagged(iwarp.OpReadBlocks, 1, payload) }
	write := func(data string, blocks ...provider.SGE) []byte {
		return softtest.Untagged(iwarp.OpWriteBlocks, 1, append(blockList(blocks...), data...))
	}
	unfinished := iwarp.AppendFrame(nil, iwarp.Header{Opcode: iwarp.OpReadBlocks, MSN: 1}, blockList(good), true)
	var tooDeep []byte
	for msn := range uint32(3) {
		tooDeep = append(tooDeep, softtest.Untagged(iwarp.OpReadBlocks, msn+1, blockList(good))...)
	}
	for name, c := range map[string]struct {
		bytes []byte
		fault iwarp.Fault
	}{
		"no count":           {read(nil), iwarp.FaultMalformed},
		"no block":           {read(blockList()), iwarp.FaultMalformed},
		"a short list":       {read(blockList(good, good)[:35]), iwarp.FaultMalformed},
		"too many blocks":    {read(blockList(slices.Repeat([]provider.SGE{good}, provider.MaxBlocks+1)...)), iwarp.FaultMalformed},
		"too many bytes":     {read(blockList(server.SGE(0, provider.MaxBlockBytes), good)), iwarp.FaultMalformed},
		"a sum that wraps":   {read(blockList(huge, good, good)), iwarp.FaultMalformed},
		"two segments":       {unfinished, iwarp.FaultMalformed},
		"READ with data":     {read(append(blockList(good), 0)), iwarp.FaultMalformed},
		"READ beyond":        {read(blockList(good, beyond)), iwarp.FaultBounds},
		"READ, no right":     {read(blockList(good, closed)), iwarp.FaultAccess},
		"too many READs":     {tooDeep, iwarp.FaultStream},
		"WRITE, short data":  {write("x", good, good), iwarp.FaultMalformed},
		"WRITE, excess data": {write("xx", good), iwarp.FaultMalformed},
		"WRITE beyond":       {write("\x00xx", good, beyond), iwarp.FaultTaggedBounds},
		"WRITE, no right":    {write("\x00xx", good, closed), iwarp.FaultTaggedSTag},
	} {
		t.Run(name, func(t *testing.T) {
			end := *server
			end.T = t
			clientOfVersion(t, &end, iwarp.ExtensionBlocks).Write(c.bytes)
			assert.ErrorIs(t, end.Event(provider.EventDisconnected).Cause, c.fault)
			assert.Equal(t, make([]byte, 256), server.Mem[:256])
		})
	}
}

func TestAPeerOfTheFirstVersionHasNoBlocks(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	p := clientOfVersion(t, server, iwarp.ExtensionVersion)
	assert.False(t, server.QP.(provider.BlockMover).MovesBlocks())
	wr := provider.SendWR{Opcode: provider.OpRead, Flags: provider.SendBlocks}
	require.ErrorIs(t, server.TryPost(wr, server.SGE(0, 1), server.SGE(1, 1)), syscall.EINVAL)
	p.Write(softtest.Untagged(iwarp.OpReadBlocks, 1, blockList(server.SGE(0, 1))))
	assert.Equal(t, iwarp.FaultOpcode, p.Segment(iwarp.OpTerminate).Terminate())
}

func TestAMalformedRequestForBlocksIsRefused(t *testing.T) {
	client, server := softtest.Pair(t)
	one := server.SGE(0, 1)
	read := provider.SendWR{Opcode: provider.OpRead, Flags: provider.SendBlocks}
	for name, sges := range map[string][]provider.SGE{
		"no block":        {client.SGE(0, 0)},
		"a short buffer":  {client.SGE(0, 1), one, one},
		"too many bytes":  {client.SGE(0, provider.MaxBlockBytes+1), server.SGE(0, provider.MaxBlockBytes), one},
		"too many blocks": append([]provider.SGE{client.SGE(0, provider.MaxBlocks+1)}, slices.Repeat([]provider.SGE{one}, provider.MaxBlocks+1)...),
	} {
		require.ErrorIs(t, client.TryPost(read, sges...), syscall.EINVAL, name)
	}
	send := provider.SendWR{Opcode: provider.OpSend, Flags: provider.SendBlocks}
	require.ErrorIs(t, client.TryPost(send, client.SGE(0, 1), one), syscall.EINVAL)
}
