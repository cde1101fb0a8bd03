package main

import (
	"bytes"
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/cmevents"
	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

func TestAMalformedCommandGetsItsStatusAndMovesNoData(t *testing.T) {
	address, ns := startTarget(t)
	h, io := attach(t, address)
	mine := testenv.Pattern(1, 1<<20)
	copy(h.memory.Bytes(), mine)
	block := mine[:512]
	for _, c := range []struct {
		name    string
		queue   *hostQueue
		command capsule
		want    uint16
	}{
		{"an unknown opcode", io, newCapsule(0x55, 1), 0x01},
		{"a property on an I/O queue", io, getProperty(0x1c), 0x01},
		{"a fused command", io, flushAll().with8(1, 0x41), 0x02},
		{"PRPs", io, flushAll().with8(1, 0), 0x02},
		{"a transfer too large", io, h.into(readAt(0, 1<<20+512), 1<<20+512), 0x02},
		{"another namespace", io, writeAt(0, 512).with32(4, 2).carrying(block), 0x0b},
		{"a write to all namespaces", io, writeAt(0, 512).with32(4, math.MaxUint32).carrying(block), 0x0b},
		{"a flush of no namespace", io, newCapsule(0, 0), 0x0b},
		{"a read after the end", io, h.into(readAt(testBlocks, 512), 512), 0x80},
		{"a write across the end", io, h.into(writeAt(testBlocks-1, 1024), 1024), 0x80},
		{"a last block that wraps", io, h.into(writeAt(math.MaxUint64, 1024), 1024), 0x80},
		{"a byte offset that wraps", io, writeAt(1<<55, 512).carrying(block), 0x80},
		{"a short buffer", io, h.into(readAt(0, 1024), 512), 0x0f},
		{"a long buffer", io, h.into(writeAt(0, 512), 1024), 0x0f},
		{"a buffer that wraps", io, h.into(readAt(0, 512), 512).with64(24, math.MaxUint64-100), 0x0f},
		{"too little in the capsule", io, writeAt(0, 1024).carrying(block).with32(32, 1024), 0x0f},
		{"capsule data of another length", io, writeAt(0, 512).carrying(mine[:1024]), 0x0f},
		{"capsule data that runs over", io, writeAt(0, 512).carrying(block).with64(24, 1), 0x0f},
		{"an offset past the capsule", io, writeAt(0, 512).carrying(block).with64(24, math.MaxUint64), 0x16},
		{"a read into the capsule", io, readAt(0, 512).carrying(block), 0x11},
		{"a list of descriptors", io, h.into(writeAt(0, 512), 512).with8(39, 0x20), 0x11},
		{"a second Connect", io, io.connectCommand().carrying(h.connectData(testNQN, h.controller)), 0x0c},

		{"an unknown admin opcode", h.admin, newCapsule(0x55, 0), 0x01},
		{"an unknown fabrics command", h.admin, newCapsule(0x7f, 0x55), 0x01},
		{"an unknown property", h.admin, getProperty(0x40), 0x02},
		{"a property of the wrong size", h.admin, getProperty(0), 0x02},
		{"a property that is read-only", h.admin, setConfig(0).with32(44, 0x1c), 0x02},
		{"an unknown feature to get", h.admin, newCapsule(0x0a, 0).with8(40, 0x55), 0x02},
		{"an unknown feature to set", h.admin, newCapsule(0x09, 0).with8(40, 0x55), 0x02},
		{"an unknown thing to identify", h.admin, h.into(identify(0x55, 1), 4096), 0x02},
		{"another namespace to identify", h.admin, h.into(identify(0, 2), 4096), 0x0b},
		{"too little room to identify", h.admin, h.into(identify(1, 0), 512), 0x0f},
		{"a log that is discovery's", h.admin, h.into(getLog(0x70, 0, 512), 512), 0x109},
		{"a log after its end", h.admin, h.into(getLog(2, math.MaxUint64-3, 512), 512), 0x02},
		{"a log of 16 GiB", h.admin, h.into(getLog(2, 0, 16<<30), 0), 0x02},
		{"too little room for a log", h.admin, h.into(getLog(2, 0, 512), 4), 0x0f},
	} {
		assert.Equal(t, c.want, c.queue.do(c.command).code, c.name)
	}
	assert.True(t, bytes.Equal(mine, h.memory.Bytes()), "the host's memory")
	assert.True(t, bytes.Equal(make([]byte, testSize), ns.mem), "the namespace")
}

func TestCommandsWithRandomFieldsAreAllAnswered(t *testing.T) {
	address, _ := startTarget(t)
	h, io := attach(t, address)
	random := rand.New(rand.NewPCG(1, 2))
	for range testenv.Scale(2000, 100) {
		q, c := io, writeAt(testBlocks-1, 512).carrying(make([]byte, 512))
		switch random.IntN(4) {
		case 0:
			c = h.into(readAt(testBlocks-8, 4096), 4096)
		case 1:
			q, c = h.admin, h.into(getLog(2, 0, 512), 512)
		case 2:
			q, c = h.admin, h.into(identify(0, 1), 4096)
		}
		// A wrong key or address would end the connection, in the host's own device.
		for range 1 + random.IntN(3) {
			if at := 4 + random.IntN(50); at < 24 || at >= 40 || c[39] == 0x01 && at != 39 {
				c[at] = []byte{0, 1, 0xff, byte(random.Uint32())}[random.IntN(4)]
			}
		}
		q.do(c)
	}
}

func TestABadConnectNamesItsField(t *testing.T) {
	address, _ := startTarget(t)
	h, _ := attach(t, address)
	admin, second, twin := h.dial(0), h.dial(2), h.dial(1)
	connect := func(q *hostQueue, data capsule) capsule { return q.connectCommand().carrying(data) }
	fresh := func() capsule { return h.connectData(testNQN, 0xffff) }
	joining := func() capsule { return h.connectData(testNQN, h.controller) }
	const inData = 1 << 16
	for _, c := range []struct {
		name    string
		queue   *hostQueue
		command capsule
		code    uint16
		field   uint64
	}{
		{"I/O before Connect", second, flushAll(), 0x0c, 0},
		{"a property before Connect", admin, getProperty(0x1c), 0x0c, 0},
		{"a later format", admin, connect(admin, fresh()).with16(40, 1), 0x180, 0},
		{"another queue", admin, connect(second, fresh()), 0x182, 42},
		{"a queue of one", admin, connect(admin, fresh()).with16(44, 0), 0x182, 44},
		{"a queue deeper than its connection", admin, connect(admin, fresh()).with16(44, 32), 0x182, 44},
		{"short data", admin, connect(admin, fresh()[:512]), 0x0f, 0},
		{"another subsystem", admin, connect(admin, h.connectData("nqn.other", 0xffff)), 0x182, inData | 256},
		{"a name without end", admin, connect(admin, h.connectData(strings.Repeat("n", 256), 0xffff)), 0x182, inData | 256},
		{"a nameless host", admin, connect(admin, fresh().with8(512, 0)), 0x182, inData | 512},
		{"a chosen controller", admin, connect(admin, joining()), 0x182, inData | 16},
		{"an unknown controller", second, connect(second, fresh()), 0x182, inData | 16},
		{"another host's name", second, connect(second, joining().with8(512, 'x')), 0x182, inData | 16},
		{"another host's id", second, connect(second, joining().with8(0, 1)), 0x182, inData | 16},
		{"a queue that exists", twin, connect(twin, joining()), 0x101, 0},
	} {
		a := c.queue.do(c.command)
		assert.Equal(t, c.code, a.code, c.name)
		assert.Equal(t, c.field, a.result, c.name)
	}
	second.must(connect(second, joining()))
}

func TestABadRequestForAQueueIsRejectedWithItsReason(t *testing.T) {
	address, _ := startTarget(t)
	h := newHost(t, address, "nqn.host")
	for name, c := range map[string]struct {
		request capsule
		want    uint16
	}{
		"a later format":     {queueRequest(0, 32).with16(0, 1), 2},
		"one queue too many": {queueRequest(5, 32), 3},
		"no receives":        {queueRequest(1, 32).with16(4, 0), 4},
		"a queue of one":     {queueRequest(1, 1), 5},
		"a deep admin queue": {queueRequest(0, 33), 5},
		"a deep I/O queue":   {queueRequest(1, 129), 5},
	} {
		_, err := qpactor.Dial(testenv.Context(t), h.loop, address, qpactor.Config{Raw: true, PrivateData: c.request}, qpactor.Handler{})
		var rejected *cmevents.RejectError
		require.ErrorAs(t, err, &rejected, name)
		assert.Equal(t, c.want, le.Uint16(rejected.PrivateData[2:]), name)
	}
	// RoCE pads a request, so only this way is it short everywhere.
	_, why := new(target).newQueue(make(record, 31))
	assert.EqualValues(t, 1, why)
}

func TestWhatCannotBeAnsweredEndsOnlyItsQueue(t *testing.T) {
	address, _ := startTarget(t)
	h, short := attach(t, address)
	short.submit(flushAll()[:63])
	short.awaitEnd()

	badKey := h.openIO(2)
	badKey.submit(h.into(writeAt(0, 8192), 8192).with32(35, ^h.memory.Remote().Key))
	badKey.awaitEnd()
	assert.Empty(t, badKey.answers, "a write that did not happen")

	h.openIO(3).must(flushAll())
}
