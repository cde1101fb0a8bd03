package rpc

import (
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

func unhex(t testing.TB, text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	require.NoError(t, err)
	return b
}

const goldenHello = "52525043 01 01 01 00 000102030405060708090a0b0c0d0e0f 00000100 04000000"

// These bytes are version 1. They must never change.
var goldenFrames = map[string]frame{
	"01 00 0102 00000007 6869": {kind: kindRequest, method: 0x102, id: 7, body: []byte("hi")},
	"01 07 0001 00000008 000000003b9aca00 0001 6d 0001 01 02 0000 0000abcd 0000000000001000 0000000000000200 78": {
		kind: kindRequest, method: 1, id: 8, timeout: time.Second, meta: []byte("m"), body: []byte("x"),
		offer: []qpactor.Remote{{Addr: 0x1000, Length: 0x200, Key: 0xabcd, Rights: qpactor.AllowWrite}},
	},
	"01 11 0001 00000009 000000003b9aca00 0000000077359400": {
		kind: kindRequest, method: 1, id: 9, timeout: time.Second, sendTime: 2 * time.Second, body: []byte{},
	},
	"04 28 ff03 00000009":                   {kind: kindFailure, notRun: true, late: true, code: CodeDeadline, id: 9, body: []byte{}},
	"02 00 0000 00000007":                   {kind: kindCancel, id: 7, body: []byte{}},
	"03 00 0000 00000007 6f6b":              {kind: kindReply, id: 7, body: []byte("ok")},
	"04 00 002a 00000007 6e6f":              {kind: kindFailure, code: 42, id: 7, body: []byte("no")},
	"04 08 ff00 00000007":                   {kind: kindFailure, notRun: true, code: CodeNoMethod, id: 7, body: []byte{}},
	"05 00 0000 00000007":                   {kind: kindBusy, id: 7, body: []byte{}},
	"06 00 0000 00000000":                   {kind: kindLeaving, body: []byte{}},
	"07 00 0000 00000000":                   {kind: kindGoodbye, body: []byte{}},
	"08 00 0000 00000000 6b":                {kind: kindCredential, body: []byte("k")},
	"09 00 0000 00000000":                   {kind: kindAdmitted, body: []byte{}},
	"0a 00 002a 00000000 6e6f":              {kind: kindEnd, code: 42, body: []byte("no")},
	"0b 00 0000 00000001 6e":                {kind: kindNotice, id: 1, body: []byte("n")},
	"0c 00 0000 00000001":                   {kind: kindNoticed, id: 1, body: []byte{}},
	"0d 00 0000 00000007":                   {kind: kindRecall, id: 7, body: []byte{}},
	"0e 00 0000 00000007":                   {kind: kindOfferFree, id: 7, body: []byte{}},
	"0f 00 0000 00000000":                   {kind: kindAddresses, body: []byte{}},
	"10 00 0000 00000002 00000002 00000001": {kind: kindConns, id: 2, body: encodeConns([]listedConn{{2, 1}})},
	"11 00 0000 00000002":                   {kind: kindLost, id: 2, body: []byte{}},
	"12 00 0000 00000007":                   {kind: kindQuery, id: 7, body: []byte{}},
	"13 40 0000 00000007 0001 00000003 0001 01 02 0000 0000abcd 0000000000001000 0000000000000200": {
		kind: kindKeys, id: 7, body: []byte{},
		keys: []keySet{{3, []qpactor.Remote{{Addr: 0x1000, Length: 0x200, Key: 0xabcd, Rights: qpactor.AllowWrite}}}},
	},
	"14 00 0000 00000005": {kind: kindProbe, id: 5, body: []byte{}},
	"15 00 0000 00000005": {kind: kindEcho, id: 5, body: []byte{}},
	"0f 00 0000 00000000 0001 1d2f 00000000000000000000ffffc0000201": {
		kind: kindAddresses, body: encodeAddresses([]portAddress{{netip.MustParseAddrPort("192.0.2.1:7471"), 1}}),
	},
}

func TestTheWireFormatHasNotChanged(t *testing.T) {
	for text, want := range goldenFrames {
		assert.Equal(t, unhex(t, text), append(want.appendHead(nil), want.body...))
		var got frame
		require.NoError(t, got.parse(unhex(t, text)))
		assert.Equal(t, want, got)
	}
	want := hello{1, 1, roleBulk, token{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, 256, 64 << 20, 0, 256}
	assert.Equal(t, unhex(t, goldenHello), want.encode())
	got, err := parseHello(unhex(t, goldenHello))
	require.NoError(t, err)
	assert.Equal(t, want, got)
	assert.Equal(t, []Code{0xff00, 0xff01, 0xff02, 0xff03, 0xff04, 0xff05},
		[]Code{CodeNoMethod, CodePanic, CodeCanceled, CodeDeadline, CodeTooLarge, CodeBacklog})
}

func TestALaterVersionThatStillSpeaksThisOneIsTaken(t *testing.T) {
	_, err := parseHello(hello{oldest: 1, newest: 9}.encode())
	assert.NoError(t, err)
	_, err = parseHello(hello{oldest: 2, newest: 9}.encode())
	assert.ErrorContains(t, err, "versions 2 to 9")
}

func TestMalformedMessagesAreProtocolErrors(t *testing.T) {
	for name, text := range map[string]string{
		"short":                 "01 00 0000 000000",
		"unknown kind":          "16 00 0000 00000001",
		"request without id":    "01 00 0000 00000000",
		"unknown flag":          "01 80 0000 00000001",
		"two forms of an offer": "01 44 0000 00000001",
		"keys with no set":      "13 40 0000 00000001 0000",
		"keys of two lengths": "13 40 0000 00000001 0002 00000000 00000001 0001 01 02 0000 00000001 0000000000001000 0000000000000001" +
			"0001 01 02 0000 00000001 0000000000001000 0000000000000002",
		"send time alone":     "01 10 0000 00000001 0000000000000001",
		"short send time":     "01 11 0000 00000001 0000000000000001 00",
		"cancel with a body":  "02 00 0000 00000001 00",
		"reply with a code":   "03 00 0001 00000001",
		"short timeout":       "01 01 0000 00000001 00",
		"negative timeout":    "01 01 0000 00000001 ffffffffffffffff",
		"meta past the end":   "01 02 0000 00000001 0002 00",
		"too many parts":      "01 04 0000 00000001 ffff",
		"part of 4 GiB":       "01 04 0000 00000001 0001 01 02 0000 00000001 0000000000001000 0000000100000000",
		"unknown descriptors": "01 04 0000 00000001 0001 09 02 0000 00000001 0000000000001000 0000000000000001",
	} {
		assert.ErrorIs(t, new(frame).parse(unhex(t, text)), qpactor.ErrProtocol, name)
	}
}

func FuzzFrame(f *testing.F) {
	for text := range goldenFrames {
		f.Add(unhex(f, text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var first, second frame
		if err := first.parse(data); err != nil {
			require.ErrorIs(t, err, qpactor.ErrProtocol)
			return
		}
		again := append(first.appendHead(nil), first.body...)
		require.Len(t, again, len(data))
		require.NoError(t, second.parse(again))
		require.Equal(t, first, second)
		// A client must never count a request as smaller than the server does.
		parts := len(first.offer)
		for _, set := range first.keys {
			parts = max(parts, len(set.parts))
		}
		request := Request{Body: first.body, Meta: first.meta, Offer: make([]qpactor.Buffer, parts)}
		rails := len(first.keys)
		if rails == 1 {
			rails = 2
		}
		require.GreaterOrEqual(t, requestSize(&request, rails), len(data))

		if conns, err := parseConns(first.body); err == nil {
			require.Equal(t, string(first.body), string(encodeConns(conns)))
		}
		if addresses, err := parseAddresses(first.body); err == nil {
			require.Equal(t, string(first.body), string(encodeAddresses(addresses)))
		}
	})
}

func FuzzHello(f *testing.F) {
	f.Add(unhex(f, goldenHello))
	f.Fuzz(func(t *testing.T, data []byte) {
		first, err := parseHello(data)
		if err != nil {
			require.ErrorIs(t, err, qpactor.ErrProtocol)
			return
		}
		second, err := parseHello(first.encode())
		require.NoError(t, err)
		require.Equal(t, first, second)
	})
}
