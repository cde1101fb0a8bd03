package iwarp_test

import (
	"encoding/hex"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

const (
	requestKey = "4d504120494420526571204672616d65"
	replyKey   = "4d504120494420526570204672616d65"
)

func unhex(t testing.TB, text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return b
}

func goldenHandshakes() map[string]iwarp.Handshake {
	return map[string]iwarp.Handshake{
		// ucmatose's request, on siw.
		requestKey + "10 02 0004 0001 0001": {Revision: 2, Enhanced: true, IRD: 1, ORD: 1, PrivateData: []byte{}},
		requestKey + "51 02 0006 8003 8004 6869": {
			Revision: 2, Enhanced: true, CRC: true, Extension: 1, IRD: 3, ORD: 4, PeerToPeer: true, RTRWrite: true, PrivateData: []byte("hi"),
		},
		replyKey + "15 02 0004 0004 0003": {Reply: true, Revision: 2, Enhanced: true, Extension: 1, IRD: 4, ORD: 3, PrivateData: []byte{}},
		replyKey + "20 01 0002 6e6f":      {Reply: true, Reject: true, Revision: 1, PrivateData: []byte("no")},
	}
}

func TestGoldenHandshakes(t *testing.T) {
	for text, want := range goldenHandshakes() {
		wire := unhex(t, text)
		assert.Equal(t, wire, want.Append(nil))
		got, missing, err := iwarp.ParseHandshake(wire, want.Reply)
		require.NoError(t, err)
		assert.Zero(t, missing)
		assert.Equal(t, want, got)
		for n := range wire {
			_, missing, err := iwarp.ParseHandshake(wire[:n], want.Reply)
			require.NoError(t, err)
			assert.True(t, missing > 0 && n+missing <= len(wire), "%d bytes ask for %d more", n, missing)
		}
	}
}

func TestAnEchoedOfferIsNoAnswer(t *testing.T) {
	reply, _, err := iwarp.ParseHandshake(unhex(t, replyKey+"11 02 0004 0001 0001"), true)
	require.NoError(t, err)
	assert.Zero(t, reply.Extension)
}

func TestBadHandshakes(t *testing.T) {
	for text, want := range map[string]string{
		"48": "does not speak iWARP", replyKey: "does not speak iWARP", requestKey + "00 03 0000": "revision 3",
		requestKey + "10 02 0201": "513 bytes", requestKey + "10 02 0002 0000": "lacks its READ depths",
	} {
		_, _, err := iwarp.ParseHandshake(unhex(t, text), false)
		assert.ErrorContains(t, err, want)
	}
}

type goldenFrame struct {
	header  iwarp.Header
	payload []byte
	crc     bool
	wire    string
}

func goldenFrames() []goldenFrame {
	first := func(op iwarp.Opcode) iwarp.Header { return iwarp.Header{Opcode: op, Last: true, MSN: 1} }
	swap := iwarp.AtomicRequest{Op: iwarp.CompareSwap, ID: 1, STag: 2, Offset: 8, Data: 4, DataMask: math.MaxUint64, Compare: 5, CompareMask: math.MaxUint64}
	return []goldenFrame{
		{first(iwarp.OpSend), []byte("hi"), true, "0014 4143 00000000 00000000 00000001 00000000 6869 0000 0b3ab392"},
		{iwarp.Header{Opcode: iwarp.OpWrite, Last: true, STag: 1}, []byte{}, true, "000e c140 00000001 0000000000000000 ebd34c5f"},
		{iwarp.Header{Opcode: iwarp.OpReadResponse, STag: 1, Offset: 2}, []byte("x"), false, "000f 8142 00000001 0000000000000002 78 000000 00000000"},
		{
			first(iwarp.OpReadRequest), iwarp.ReadRequest{SinkSTag: 1, SinkOffset: 2, Size: 3, SourceSTag: 4, SourceOffset: 5}.Append(nil), false,
			"002e 4141 00000000 00000001 00000001 00000000 00000001 0000000000000002 00000003 00000004 0000000000000005 00000000",
		},
		{first(iwarp.OpImmediate), iwarp.Immediate{Value: 7}.Append(nil), false, "001a 4148 00000000 00000000 00000001 00000000 00000007 00000000 00000000"},
		{
			first(iwarp.OpImmediate), iwarp.Immediate{Value: 7, ForNextSend: true}.Append(nil), false,
			"001a 4148 00000000 00000000 00000001 00000000 00000007 726c0101 00000000",
		},
		{
			first(iwarp.OpAtomicRequest), swap.Append(nil), false,
			"0046 414a 00000000 00000001 00000001 00000000 00000002 00000001 00000002 0000000000000008" +
				"0000000000000004 ffffffffffffffff 0000000000000005 ffffffffffffffff 00000000",
		},
		{
			first(iwarp.OpAtomicResponse), iwarp.AtomicResponse{ID: 1, Original: 5}.Append(nil), false,
			"001e 414b 00000000 00000003 00000001 00000000 00000001 0000000000000005 00000000",
		},
		{first(iwarp.OpTerminate), iwarp.AppendTerminate(nil, iwarp.FaultCRC, nil), false, "0016 4147 00000000 00000002 00000001 00000000 20020000 00000000"},
	}
}

func TestGoldenFrames(t *testing.T) {
	for _, golden := range goldenFrames() {
		wire := unhex(t, golden.wire)
		assert.Equal(t, wire, iwarp.AppendFrame(nil, golden.header, golden.payload, golden.crc))
		assert.Nil(t, iwarp.NextFrame(wire[:len(wire)-1]))
		var got iwarp.Segment
		require.NoError(t, got.Parse(iwarp.NextFrame(wire), golden.crc))
		assert.Equal(t, iwarp.Segment{Header: golden.header, Payload: golden.payload}, got)
	}
}

func TestTerminate(t *testing.T) {
	send := unhex(t, goldenFrames()[0].wire)
	standard := iwarp.AppendTerminate(nil, iwarp.FaultNoBuffer, send)
	assert.Equal(t, unhex(t, "1202c000 0014 4143 00000000 00000000 00000001 00000000"), standard)
	for _, payload := range [][]byte{standard, unhex(t, "21020300")} {
		segment := iwarp.Segment{Payload: payload}
		assert.Equal(t, iwarp.FaultNoBuffer, segment.Terminate(), "siw swaps the first two fields")
	}
}

func TestMaskedAtomics(t *testing.T) {
	assert.EqualValues(t, 0x0100, iwarp.AtomicRequest{Data: 1}.Apply(0x00ff))
	assert.EqualValues(t, 0x0200, iwarp.AtomicRequest{Data: 0x0101, DataMask: 0x80}.Apply(0x01ff))
	swap := iwarp.AtomicRequest{Op: iwarp.CompareSwap, Data: 0xaaaa, DataMask: 0xff00, Compare: 0x34, CompareMask: 0xff}
	assert.EqualValues(t, 0xaa34, swap.Apply(0x1234))
	assert.EqualValues(t, 0x1235, swap.Apply(0x1235))
}

// FuzzParse checks that whatever decodes encodes to something that decodes alike.
func FuzzParse(f *testing.F) {
	for text := range goldenHandshakes() {
		f.Add(unhex(f, text))
	}
	for _, golden := range goldenFrames() {
		f.Add(unhex(f, golden.wire))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, reply := range []bool{false, true} {
			if h, missing, err := iwarp.ParseHandshake(data, reply); err == nil && missing == 0 {
				again, _, err := iwarp.ParseHandshake(h.Append(nil), reply)
				require.NoError(t, err)
				require.Equal(t, h, again)
			}
		}
		var s, again iwarp.Segment
		if frame := iwarp.NextFrame(data); frame != nil && s.Parse(frame, false) == nil {
			require.NoError(t, again.Parse(iwarp.AppendFrame(nil, s.Header, s.Payload, true), true))
			require.Equal(t, s, again)
			quoted := iwarp.Segment{Payload: iwarp.AppendTerminate(nil, s.Terminate(), frame)}
			require.Equal(t, s.Terminate(), quoted.Terminate())
		}
	})
}
