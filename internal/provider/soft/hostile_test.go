//go:build linux

package soft

import (
	"bytes"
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
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

// patched changes one byte of a frame, and mends its CRC.
func patched(frame []byte, at int, value byte) []byte {
	frame[at] = value
	return iwarp.AppendTrailer(frame[:2+int(frame[1])], 0, true)
}

func TestAViolationEndsOnlyThatConnection(t *testing.T) {
	d := testDevice(t)
	bystander, server := newEnd(t, d), newEnd(t, d)
	connect(bystander, server)
	healthy := server.qp
	key, base := own(server.pd.Register(server.mem[64:128], allAccess))(t).RKey(), server.addr(64)
	private := own(server.pd.Register(server.mem[64:128], provider.AccessLocalWrite))(t).RKey()
	otherPD := own(bystander.pd.Register(server.mem[64:128], allAccess))(t).RKey()
	read := func(msn, key uint32, addr uint64, size uint32) []byte {
		return untagged(iwarp.OpReadRequest, msn, iwarp.ReadRequest{SourceSTag: key, SourceOffset: addr, Size: size}.Append(nil))
	}
	add := func(key uint32, addr uint64) []byte {
		return untagged(iwarp.OpAtomicRequest, 1, iwarp.AtomicRequest{STag: key, Offset: addr, Data: 1}.Append(nil))
	}
	send := func() []byte { return untagged(iwarp.OpSend, 1, nil) }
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
		"wrong MSN":            {untagged(iwarp.OpSend, 2, nil), iwarp.FaultMSN},
		"wrong offset":         {patched(send(), 16, 0xff), iwarp.FaultOffset},
		"invalidation":         {untagged(iwarp.OpSendInvalidate, 1, nil), iwarp.FaultInvalidate},
		"oversized SEND":       {untagged(iwarp.OpSend, 1, bytes.Repeat([]byte{1}, 65000)), iwarp.FaultTooLong},
		"WRITE, guessed key":   {tagged(iwarp.OpWrite, key+1, base, "x"), iwarp.FaultTaggedSTag},
		"WRITE, no right":      {tagged(iwarp.OpWrite, private, base, "x"), iwarp.FaultTaggedSTag},
		"WRITE, other PD":      {tagged(iwarp.OpWrite, otherPD, base, "x"), iwarp.FaultTaggedSTag},
		"WRITE before":         {tagged(iwarp.OpWrite, key, base-1, "xx"), iwarp.FaultTaggedBounds},
		"WRITE beyond":         {tagged(iwarp.OpWrite, key, base+63, "xx"), iwarp.FaultTaggedBounds},
		"WRITE that wraps":     {tagged(iwarp.OpWrite, key, math.MaxUint64, "xx"), iwarp.FaultTaggedWrap},
		"READ, no right":       {read(1, private, base, 1), iwarp.FaultAccess},
		"READ of 4 GiB":        {read(1, key, base, math.MaxUint32), iwarp.FaultBounds},
		"READ request, short":  {untagged(iwarp.OpReadRequest, 1, make([]byte, 27)), iwarp.FaultMalformed},
		"atomic, no right":     {add(private, base), iwarp.FaultAccess},
		"atomic, misaligned":   {add(key, base+4), iwarp.FaultStream},
		"atomic beyond":        {add(key, base+64), iwarp.FaultBounds},
		"unrequested response": {tagged(iwarp.OpReadResponse, key, base, "x"), iwarp.FaultOpcode},
	} {
		t.Run(name, func(t *testing.T) {
			victim, request := *server, siwRequest()
			victim.t, request.CRC = t, true
			p, _ := foreignClient(t, &victim, request, generous())
			victim.receive(0, 64)
			p.write(c.bytes)
			assert.Equal(t, c.fault, p.segment(iwarp.OpTerminate).Terminate())
			p.awaitClose()
			assert.ErrorIs(t, victim.event(provider.EventDisconnected).Cause, c.fault)
			want := provider.StatusFlushed
			if c.fault == iwarp.FaultTooLong {
				want = provider.StatusLocalLength
			}
			assert.Equal(t, provider.Completion{Status: want, QPNumber: victim.qp.Number()}, victim.completion(want))
			assert.Equal(t, make([]byte, 256), server.mem[:256])
		})
	}
	server.receive(0, 1)
	bystander.send(0, 1)
	assert.Equal(t, healthy.Number(), server.success().QPNumber)
}

func TestReadsBeyondTheAgreedDepth(t *testing.T) {
	server := newEnd(t, testDevice(t))
	p, _ := foreignClient(t, server, siwRequest(), provider.ConnParam{})
	p.write(untagged(iwarp.OpReadRequest, 1, iwarp.ReadRequest{}.Append(nil)))
	assert.Equal(t, iwarp.FaultStream, p.segment(iwarp.OpTerminate).Terminate())
}

func TestAResponseMustFitItsRead(t *testing.T) {
	for _, response := range [][]byte{
		tagged(iwarp.OpReadResponse, sinkSTag, 0, "12345"), tagged(iwarp.OpReadResponse, sinkSTag, 0, "123"),
		tagged(iwarp.OpReadResponse, sinkSTag, 1, "123"), tagged(iwarp.OpReadResponse, 9, 0, "1234"),
	} {
		server := newEnd(t, testDevice(t))
		p, _ := foreignClient(t, server, siwRequest(), generous())
		p.write(tagged(iwarp.OpWrite, 1, 0, ""))
		server.post(provider.SendWR{Opcode: provider.OpRead}, server.sge(0, 4))
		p.segment(iwarp.OpReadRequest)
		p.write(response)
		server.completion(provider.StatusBadResponse)
		assert.Equal(t, make([]byte, 8), server.mem[:8])
	}
}

func TestUnfinishedMessages(t *testing.T) {
	half := iwarp.AppendFrame(nil, iwarp.Header{Opcode: iwarp.OpSend, MSN: 1}, []byte("a"), false)
	for _, says := range [][]byte{half[:1], half[:len(half)-1], half} {
		for _, cause := range []error{io.ErrUnexpectedEOF, syscall.ETIMEDOUT} {
			d := testDevice(t)
			stalls := errors.Is(cause, syscall.ETIMEDOUT)
			if stalls {
				d.timeouts.stall = 5 * time.Millisecond
			}
			server := newEnd(t, d)
			p, _ := foreignClient(t, server, siwRequest(), generous())
			server.receive(0, 8)
			if p.write(says); !stalls {
				require.NoError(t, p.conn.Close())
			}
			assert.ErrorIs(t, server.event(provider.EventDisconnected).Cause, cause)
			server.completion(provider.StatusFlushed)
		}
	}
}

func TestAFrameMayArriveByteByByte(t *testing.T) {
	server := newEnd(t, testDevice(t))
	p, _ := foreignClient(t, server, siwRequest(), generous())
	server.receive(0, 5)
	frame := untagged(iwarp.OpSend, 1, []byte("hello"))
	for i := range frame {
		p.write(frame[i : i+1])
		_, _, err := server.channel.Next()
		require.NoError(t, err)
	}
	server.success()
	assert.Equal(t, "hello", string(server.mem[:5]))
}

func TestAFloodWithNoReceivesIsHeldBack(t *testing.T) {
	d := testDevice(t)
	server := newEnd(t, d)
	p, _ := foreignClient(t, server, siwRequest(), generous())
	const size, limit = 60000, 2000
	sent := uint32(0)
	for ; sent < limit; sent++ {
		require.NoError(t, p.conn.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
		if _, err := p.conn.Write(untagged(iwarp.OpSend, sent+1, make([]byte, size))); err != nil {
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			break
		}
	}
	require.Less(t, sent, uint32(limit))
	assert.LessOrEqual(t, d.heldBytes.Load(), int64(heldPerStream+scratchSize))
	for range sent {
		server.receive(0, size)
		require.EqualValues(t, size, server.success().Length)
	}
}

func TestLimitedRNRRetries(t *testing.T) {
	for _, retries := range []uint8{0, 3} {
		d := testDevice(t)
		d.timeouts.rnr = time.Millisecond
		p, _ := foreignClient(t, newEnd(t, d), siwRequest(), provider.ConnParam{RNRRetryCount: retries})
		p.write(untagged(iwarp.OpSend, 1, nil))
		assert.Equal(t, iwarp.FaultNoBuffer, p.segment(iwarp.OpTerminate).Terminate())
	}
}

// FuzzStream feeds a QP a peer's bytes in two reads. They may change only the receives and the exposed window.
func FuzzStream(f *testing.F) {
	const key, base, window = 0x11223344, 0x1000, 64
	f.Add(slices.Concat(untagged(iwarp.OpSend, 1, []byte("a")), untagged(iwarp.OpSend, 2, nil), tagged(iwarp.OpWrite, key, base+60, "abcd")), uint16(7))
	f.Add(slices.Concat(untagged(iwarp.OpImmediate, 1, iwarp.Immediate{ForNextSend: true}.Append(nil)), untagged(iwarp.OpSend, 2, nil)), uint16(0))
	f.Add(slices.Concat(tagged(iwarp.OpReadResponse, sinkSTag, 0, "12345678"), untagged(iwarp.OpAtomicResponse, 1, iwarp.AtomicResponse{ID: 1}.Append(nil))), uint16(30))
	f.Add(untagged(iwarp.OpReadRequest, 1, iwarp.ReadRequest{SourceSTag: key, SourceOffset: base, Size: window}.Append(nil)), uint16(1))
	f.Add(untagged(iwarp.OpAtomicRequest, 1, iwarp.AtomicRequest{STag: key, Offset: base + 56, Data: 1}.Append(nil)), uint16(2))
	f.Add(untagged(iwarp.OpTerminate, 1, iwarp.AppendTerminate(nil, iwarp.FaultBounds, nil)), uint16(3))
	d := newDevice()
	shared := newEnd(f, d)
	// Real keys and addresses differ from run to run, so a fuzzer would never find them.
	d.keys.regions[key] = &mr{pd: shared.pd.(*pd), mem: shared.mem[256:][:window], base: base, access: allAccess}
	f.Fuzz(func(t *testing.T, data []byte, split uint16) {
		e := *shared
		e.t = t
		e.id, e.qp = own(e.events.NewID(provider.SpaceTCP))(t), own(e.pd.NewQP(e.config(provider.RC)))(t)
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
		require.NoError(t, err)
		defer closeSocket(fds[1])
		q := e.qp.(*qp)
		require.NoError(t, q.connect(e.id.(*id), fds[0], terms{soft: true, ird: 2, ord: 2, rnrRetries: unlimitedRetries}, provider.Event{}))
		e.receive(0, 32)
		e.post(provider.SendWR{Opcode: provider.OpRead}, e.sge(64, 8))
		e.post(provider.SendWR{Opcode: provider.OpFetchAdd}, e.sge(72, 8))
		cut := min(int(split), len(data))
		for _, part := range [][]byte{data[:cut], data[cut:]} {
			_, _ = unix.Write(fds[1], part) // It fails once the QP has hung up.
			q.recvCQ.engine.drive()
		}
		e.receive(32, 32)
		require.NoError(t, q.Modify(provider.QPAttr{State: provider.StateError}, provider.AttrState))
		n, err := e.cq.Poll(make([]provider.Completion, 8))
		require.NoError(t, err)
		require.Equal(t, 4, n, "each request completes once")
		require.Zero(t, d.heldBytes.Load())
		for _, guard := range [][]byte{e.mem[80:256], e.mem[256+window : 512]} {
			require.Equal(t, make([]byte, len(guard)), guard)
		}
	})
}
