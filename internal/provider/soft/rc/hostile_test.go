//go:build linux

package rc_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/engine"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/softtest"
)

// patched changes one byte of a frame, and mends its CRC.
func patched(frame []byte, at int, value byte) []byte {
	frame[at] = value
	return iwarp.AppendTrailer(frame[:2+int(frame[1])], 0, true)
}

func TestAViolationEndsOnlyThatConnection(t *testing.T) {
	d := softtest.NewDevice(t)
	bystander, server := softtest.NewEnd(t, d), softtest.NewEnd(t, d)
	softtest.Connect(bystander, server)
	healthy := server.QP
	key, base := softtest.Own(server.PD.Register(server.Mem[64:128], softtest.AllAccess))(t).RKey(), server.Addr(64)
	private := softtest.Own(server.PD.Register(server.Mem[64:128], provider.AccessLocalWrite))(t).RKey()
	otherPD := softtest.Own(bystander.PD.Register(server.Mem[64:128], softtest.AllAccess))(t).RKey()
	read := func(msn, key uint32, addr uint64, size uint32) []byte {
		return softtest.Untagged(iwarp.OpReadRequest, msn, iwarp.ReadRequest{SourceSTag: key, SourceOffset: addr, Size: size}.Append(nil))
	}
	add := func(key uint32, addr uint64) []byte {
		return softtest.Untagged(iwarp.OpAtomicRequest, 1, iwarp.AtomicRequest{STag: key, Offset: addr, Data: 1}.Append(nil))
	}
	send := func() []byte { return softtest.Untagged(iwarp.OpSend, 1, nil) }
	for name, c := range map[string]struct {
		bytes []byte
		fault iwarp.Fault
	}{
		"bad CRC":              {append(send()[:20], 1, 2, 3, 4), iwarp.FaultCRC},
		"no header":            {iwarp.AppendTrailer([]byte{0, 0}, 0, true), iwarp.FaultMalformed},
		"short header":         {patched(send(), 1, 14), iwarp.FaultMalformed},
		"DDP version":          {patched(send(), 2, 0x42), iwarp.FaultUntaggedVersion},
		"RDMAP version":        {patched(send(), 3, 0x83), iwarp.FaultVersion},
		"unknown opcode":       {patched(send(), 3, 0x4f), iwarp.FaultOpcode},
		"tagged SEND":          {patched(send(), 2, 0xc1), iwarp.FaultOpcode},
		"wrong queue":          {patched(send(), 11, 9), iwarp.FaultQueue},
		"wrong MSN":            {softtest.Untagged(iwarp.OpSend, 2, nil), iwarp.FaultMSN},
		"wrong offset":         {patched(send(), 16, 0xff), iwarp.FaultOffset},
		"invalidation":         {softtest.Untagged(iwarp.OpSendInvalidate, 1, nil), iwarp.FaultInvalidate},
		"oversized SEND":       {softtest.Untagged(iwarp.OpSend, 1, bytes.Repeat([]byte{1}, 65000)), iwarp.FaultTooLong},
		"WRITE, guessed key":   {softtest.Tagged(iwarp.OpWrite, key+1, base, "x"), iwarp.FaultTaggedSTag},
		"WRITE, no right":      {softtest.Tagged(iwarp.OpWrite, private, base, "x"), iwarp.FaultTaggedSTag},
		"WRITE, other PD":      {softtest.Tagged(iwarp.OpWrite, otherPD, base, "x"), iwarp.FaultTaggedSTag},
		"WRITE before":         {softtest.Tagged(iwarp.OpWrite, key, base-1, "xx"), iwarp.FaultTaggedBounds},
		"WRITE beyond":         {softtest.Tagged(iwarp.OpWrite, key, base+63, "xx"), iwarp.FaultTaggedBounds},
		"WRITE that wraps":     {softtest.Tagged(iwarp.OpWrite, key, math.MaxUint64, "xx"), iwarp.FaultTaggedWrap},
		"READ, no right":       {read(1, private, base, 1), iwarp.FaultAccess},
		"READ of 4 GiB":        {read(1, key, base, math.MaxUint32), iwarp.FaultBounds},
		"READ request, short":  {softtest.Untagged(iwarp.OpReadRequest, 1, make([]byte, 27)), iwarp.FaultMalformed},
		"atomic, no right":     {add(private, base), iwarp.FaultAccess},
		"atomic, misaligned":   {add(key, base+4), iwarp.FaultStream},
		"atomic beyond":        {add(key, base+64), iwarp.FaultBounds},
		"unrequested response": {softtest.Tagged(iwarp.OpReadResponse, key, base, "x"), iwarp.FaultOpcode},
	} {
		t.Run(name, func(t *testing.T) {
			victim, request := *server, softtest.SiwRequest()
			victim.T, request.CRC = t, true
			p, _ := softtest.ForeignClient(t, &victim, request, softtest.Generous())
			victim.Receive(0, 64)
			p.Write(c.bytes)
			assert.Equal(t, c.fault, p.Segment(iwarp.OpTerminate).Terminate())
			p.AwaitClose()
			assert.ErrorIs(t, victim.Event(provider.EventDisconnected).Cause, c.fault)
			want := provider.StatusFlushed
			if c.fault == iwarp.FaultTooLong {
				want = provider.StatusLocalLength
			}
			assert.Equal(t, provider.Completion{Status: want, QPNumber: victim.QP.Number()}, victim.Completion(want))
			assert.Equal(t, make([]byte, 256), server.Mem[:256])
		})
	}
	server.Receive(0, 1)
	bystander.Send(0, 1)
	assert.Equal(t, healthy.Number(), server.Success().QPNumber)
}

func TestReadsBeyondTheAgreedDepth(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	p, _ := softtest.ForeignClient(t, server, softtest.SiwRequest(), provider.ConnParam{})
	p.Write(softtest.Untagged(iwarp.OpReadRequest, 1, iwarp.ReadRequest{}.Append(nil)))
	assert.Equal(t, iwarp.FaultStream, p.Segment(iwarp.OpTerminate).Terminate())
}

func TestAResponseMustFitItsRead(t *testing.T) {
	for _, response := range [][]byte{
		softtest.Tagged(iwarp.OpReadResponse, rc.SinkSTag, 0, "12345"), softtest.Tagged(iwarp.OpReadResponse, rc.SinkSTag, 0, "123"),
		softtest.Tagged(iwarp.OpReadResponse, rc.SinkSTag, 1, "123"), softtest.Tagged(iwarp.OpReadResponse, 9, 0, "1234"),
	} {
		server := softtest.NewEnd(t, softtest.NewDevice(t))
		p, _ := softtest.ForeignClient(t, server, softtest.SiwRequest(), softtest.Generous())
		p.Write(softtest.Tagged(iwarp.OpWrite, 1, 0, ""))
		server.Post(provider.SendWR{Opcode: provider.OpRead}, server.SGE(0, 4))
		p.Segment(iwarp.OpReadRequest)
		p.Write(response)
		server.Completion(provider.StatusBadResponse)
		assert.Equal(t, make([]byte, 8), server.Mem[:8])
	}
}

func TestUnfinishedMessages(t *testing.T) {
	half := iwarp.AppendFrame(nil, iwarp.Header{Opcode: iwarp.OpSend, MSN: 1}, []byte("a"), false)
	for _, says := range [][]byte{half[:1], half[:len(half)-1], half} {
		for _, cause := range []error{io.ErrUnexpectedEOF, syscall.ETIMEDOUT} {
			d := softtest.NewDevice(t)
			stalls := errors.Is(cause, syscall.ETIMEDOUT)
			if stalls {
				d.RC.Timeouts.Stall = 5 * time.Millisecond
			}
			server := softtest.NewEnd(t, d)
			p, _ := softtest.ForeignClient(t, server, softtest.SiwRequest(), softtest.Generous())
			server.Receive(0, 8)
			p.Write(says)
			if !stalls {
				require.NoError(t, p.Conn.Close())
			}
			assert.ErrorIs(t, server.Event(provider.EventDisconnected).Cause, cause)
			server.Completion(provider.StatusFlushed)
		}
	}
}

func TestAFrameMayArriveByteByByte(t *testing.T) {
	server := softtest.NewEnd(t, softtest.NewDevice(t))
	p, _ := softtest.ForeignClient(t, server, softtest.SiwRequest(), softtest.Generous())
	server.Receive(0, 5)
	frame := softtest.Untagged(iwarp.OpSend, 1, []byte("hello"))
	for i := range frame {
		p.Write(frame[i : i+1])
		_, _, err := server.Channel.Next()
		require.NoError(t, err)
	}
	server.Success()
	assert.Equal(t, "hello", string(server.Mem[:5]))
}

func TestAFloodWithNoReceivesIsHeldBack(t *testing.T) {
	d := softtest.NewDevice(t)
	server := softtest.NewEnd(t, d)
	p, _ := softtest.ForeignClient(t, server, softtest.SiwRequest(), softtest.Generous())
	const size, limit = 60000, 2000
	sent := uint32(0)
	for ; sent < limit; sent++ {
		require.NoError(t, p.Conn.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		if _, err := p.Conn.Write(softtest.Untagged(iwarp.OpSend, sent+1, make([]byte, size))); err != nil {
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			break
		}
	}
	require.Less(t, sent, uint32(limit))
	assert.LessOrEqual(t, d.RC.HeldBytes.Load(), int64(rc.MaxHeldPerStream+engine.ScratchSize))
	for range sent {
		server.Receive(0, size)
		require.EqualValues(t, size, server.Success().Length)
	}
}

func TestLimitedRNRRetries(t *testing.T) {
	for _, retries := range []uint8{0, 3} {
		d := softtest.NewDevice(t)
		d.RC.Timeouts.RNR = time.Millisecond
		p, _ := softtest.ForeignClient(t, softtest.NewEnd(t, d), softtest.SiwRequest(), provider.ConnParam{RNRRetryCount: retries})
		p.Write(softtest.Untagged(iwarp.OpSend, 1, nil))
		assert.Equal(t, iwarp.FaultNoBuffer, p.Segment(iwarp.OpTerminate).Terminate())
	}
}

// FuzzStream feeds a QP a peer's bytes in two reads. They may change only the receives and the exposed window.
func FuzzStream(f *testing.F) {
	const key, base, window = 0x11223344, 0x5566778899aabb40, 64
	f.Add(slices.Concat(softtest.Untagged(iwarp.OpSend, 1, []byte("a")), softtest.Untagged(iwarp.OpSend, 2, nil), softtest.Tagged(iwarp.OpWrite, key, base+60, "abcd")), uint16(7))
	f.Add(slices.Concat(softtest.Untagged(iwarp.OpImmediate, 1, iwarp.Immediate{ForNextSend: true}.Append(nil)), softtest.Untagged(iwarp.OpSend, 2, nil)), uint16(0))
	f.Add(slices.Concat(softtest.Tagged(iwarp.OpReadResponse, rc.SinkSTag, 0, "12345678"), softtest.Untagged(iwarp.OpAtomicResponse, 1, iwarp.AtomicResponse{ID: 1}.Append(nil))), uint16(30))
	f.Add(softtest.Untagged(iwarp.OpReadRequest, 1, iwarp.ReadRequest{SourceSTag: key, SourceOffset: base, Size: window}.Append(nil)), uint16(1))
	f.Add(softtest.Untagged(iwarp.OpAtomicRequest, 1, iwarp.AtomicRequest{STag: key, Offset: base + 56, Data: 1}.Append(nil)), uint16(2))
	f.Add(softtest.Untagged(iwarp.OpTerminate, 1, iwarp.AppendTerminate(nil, iwarp.FaultBounds, nil)), uint16(3))
	blocks := blockList(provider.SGE{Addr: base, Length: 1, LKey: key}, provider.SGE{Addr: base + 62, Length: 2, LKey: key})
	f.Add(softtest.Untagged(iwarp.OpReadBlocks, 1, blocks), uint16(25))
	f.Add(softtest.Untagged(iwarp.OpWriteBlocks, 1, append(blocks, "abc"...)), uint16(25))
	d := soft.NewDevice()
	shared := softtest.NewEnd(f, d)
	// The window's address ends in the same byte as base, since the memory starts at a page.
	const windowAt = 256 + base&0xff
	exposed := softtest.Own(shared.PD.Register(shared.Mem[windowAt:][:window], softtest.AllAccess))(f)
	// Real keys and addresses differ from run to run, so a fuzzer would never find them. The input
	// names them by key, and by all but the last byte of base.
	withRealNames := func(data []byte) []byte {
		order := binary.BigEndian
		data = bytes.ReplaceAll(data, order.AppendUint32(nil, key), order.AppendUint32(nil, exposed.RKey()))
		return bytes.ReplaceAll(data, order.AppendUint64(nil, base)[:7], order.AppendUint64(nil, exposed.Addr())[:7])
	}
	f.Fuzz(func(t *testing.T, data []byte, split uint16) {
		e := *shared
		e.T = t
		e.ID, e.QP = softtest.Own(e.Events.NewID(provider.SpaceTCP))(t), softtest.Own(e.PD.NewQP(e.Config(provider.RC)))(t)
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
		require.NoError(t, err)
		defer sock.Close(fds[1])
		q := connectSocket(&e, fds[0])
		e.Receive(0, 32)
		e.Post(provider.SendWR{Opcode: provider.OpRead}, e.SGE(64, 8))
		e.Post(provider.SendWR{Opcode: provider.OpFetchAdd}, e.SGE(72, 8))
		data = withRealNames(data)
		cut := min(int(split), len(data))
		for _, part := range [][]byte{data[:cut], data[cut:]} {
			_, _ = unix.Write(fds[1], part) // It fails once the QP has hung up.
			q.RecvEngine().Drive(engine.Polling)
		}
		e.Receive(32, 32)
		require.NoError(t, q.Modify(provider.QPAttr{State: provider.StateError}, provider.AttrState))
		n, err := e.CQ.Poll(make([]provider.Completion, 8))
		require.NoError(t, err)
		require.Equal(t, 4, n, "each request completes once")
		require.Zero(t, d.RC.HeldBytes.Load())
		for _, guard := range [][]byte{e.Mem[80:windowAt], e.Mem[windowAt+window : 512]} {
			require.Equal(t, make([]byte, len(guard)), guard)
		}
	})
}
