package main

import (
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file is a small NVMe host. It spells out the specification's numbers, so as not to share the target's mistakes.

const testNQN = "nqn.2026-01.com.example:test"

var le = binary.LittleEndian

// capsule is a command in the making.
type capsule []byte

func newCapsule(opcode byte, namespace uint32) capsule {
	c := make(capsule, 64)
	c[0], c[1], c[39] = opcode, 0x40, 0x40
	return c.with32(4, namespace)
}

func (c capsule) with8(at int, v uint8) capsule   { c[at] = v; return c }
func (c capsule) with16(at int, v uint16) capsule { le.PutUint16(c[at:], v); return c }
func (c capsule) with32(at int, v uint32) capsule { le.PutUint32(c[at:], v); return c }
func (c capsule) with64(at int, v uint64) capsule { le.PutUint64(c[at:], v); return c }

func (c capsule) carrying(data []byte) capsule {
	return append(c.with64(24, 0).with32(32, uint32(len(data))).with8(39, 0x01), data...)
}

func (c capsule) pointingAt(r qpactor.Remote, size int) capsule {
	return c.with64(24, r.Addr).with32(32, uint32(size)).with32(35, r.Key).with8(39, 0x40)
}

func blocks(opcode byte, first uint64, size int) capsule {
	return newCapsule(opcode, 1).with64(40, first).with16(48, uint16(size/512-1))
}

func readAt(first uint64, size int) capsule  { return blocks(2, first, size) }
func writeAt(first uint64, size int) capsule { return blocks(1, first, size) }
func flushAll() capsule                      { return newCapsule(0, 1) }
func keepAlive() capsule                     { return newCapsule(0x18, 0) }
func getProperty(offset uint32) capsule      { return newCapsule(0x7f, 4).with32(44, offset) }
func setConfig(value uint32) capsule         { return newCapsule(0x7f, 0).with32(44, 0x14).with32(48, value) }

func identify(what uint8, namespace uint32) capsule { return newCapsule(6, namespace).with8(40, what) }

func getLog(which uint8, offset uint64, size int) capsule {
	return newCapsule(2, 0).with8(40, which).with32(42, uint32(size/4-1)).with64(48, offset)
}

type answer struct {
	result          uint64
	head, queue, id uint16
	// code is the status without its bit for "do not retry".
	code uint16
}

// hostQueue is the host's end of a queue.
type hostQueue struct {
	t       *testing.T
	conn    *qpactor.Conn
	id      uint16
	answers chan answer
	closed  chan error
	lastID  uint16
}

// testHost has one buffer, which the commands of all its queues point at.
type testHost struct {
	t       *testing.T
	loop    *loop.Loop
	address string
	name    string
	memory  *qpactor.Region

	admin      *hostQueue
	controller uint16
}

func newHost(t *testing.T, address, name string) *testHost {
	l := rig.NewLoop(t, loop.Config{})
	memory := rig.Expose(t, rig.MemoryOn(t, l), 1<<20, qpactor.AllowRead|qpactor.AllowWrite)
	return &testHost{t: t, loop: l, address: address, name: name, memory: memory}
}

// attach returns a host with an enabled controller, and its first I/O queue.
func attach(t *testing.T, address string) (*testHost, *hostQueue) {
	h := newHost(t, address, "nqn.host")
	h.enable(testNQN, 0)
	return h, h.openIO(1)
}

func queueRequest(id, depth uint16) capsule {
	return make(capsule, 32).with16(2, id).with16(4, depth).with16(6, depth-1)
}

func (h *testHost) dial(id uint16) *hostQueue {
	q := &hostQueue{t: h.t, id: id, answers: make(chan answer, 256), closed: make(chan error, 1)}
	config := qpactor.Config{Raw: true, RecvDepth: 64, RecvSize: 64, PrivateData: queueRequest(id, 32)}
	q.conn = rig.Dial(h.t, h.loop, h.address, config, qpactor.Handler{
		OnMessage: func(_ *qpactor.Conn, m qpactor.Message) {
			d := m.Data
			assert.Len(h.t, d, 16)
			q.answers <- answer{le.Uint64(d), le.Uint16(d[8:]), le.Uint16(d[10:]), le.Uint16(d[12:]), le.Uint16(d[14:]) >> 1 & 0x7ff}
		},
		OnClose: func(_ *qpactor.Conn, err error) { q.closed <- err },
	})
	return q
}

func (h *testHost) connectData(subsystem string, controller uint16) capsule {
	data := make(capsule, 1024).with16(16, controller)
	copy(data[256:], subsystem)
	copy(data[512:], h.name)
	return data
}

func (q *hostQueue) connectCommand() capsule {
	return newCapsule(0x7f, 1).with16(42, q.id).with16(44, 31)
}

// enable makes a controller. As Linux does, it lets the target fetch the admin queue's Connect data.
func (h *testHost) enable(subsystem string, keepAlive time.Duration) {
	h.admin = h.dial(0)
	connect := h.admin.connectCommand().with32(48, uint32(keepAlive.Milliseconds()))
	h.controller = uint16(h.admin.must(h.offering(connect, h.connectData(subsystem, 0xffff))))
	h.admin.must(setConfig(0x460001))
	require.EqualValues(h.t, 1, h.admin.must(getProperty(0x1c)))
}

func (h *testHost) openIO(id uint16) *hostQueue {
	q := h.dial(id)
	q.must(q.connectCommand().carrying(h.connectData(testNQN, h.controller)))
	return q
}

// offering puts data in the host's buffer, for the command to fetch.
func (h *testHost) offering(c capsule, data []byte) capsule {
	copy(h.memory.Bytes(), data)
	return h.into(c, len(data))
}

func (h *testHost) into(c capsule, size int) capsule { return c.pointingAt(h.memory.Remote(), size) }

// get runs a command that returns size bytes.
func (h *testHost) get(q *hostQueue, c capsule, size int) []byte {
	h.t.Helper()
	q.must(h.offering(c, slices.Repeat([]byte{0xee}, size)))
	return slices.Clone(h.memory.Bytes()[:size])
}

func (h *testHost) read(q *hostQueue, first uint64, size int) []byte {
	h.t.Helper()
	return h.get(q, readAt(first, size), size)
}

func (q *hostQueue) submit(c capsule) (id uint16) {
	q.t.Helper()
	q.lastID++
	require.NoError(q.t, q.conn.Send(c.with16(2, q.lastID)))
	return q.lastID
}

// await requires the next answer to be the one for id.
func (q *hostQueue) await(id uint16) answer {
	q.t.Helper()
	a := testenv.Receive(q.t, q.answers, "the answer to command %d", id)
	require.Equal(q.t, id, a.id, "the command that was answered")
	require.Equal(q.t, q.id, a.queue)
	return a
}

func (q *hostQueue) do(c capsule) answer {
	q.t.Helper()
	return q.await(q.submit(c))
}

func (q *hostQueue) must(c capsule) (result uint64) {
	q.t.Helper()
	a := q.do(c)
	require.Zerof(q.t, a.code, "status %#x for opcode %#x", a.code, c[0])
	return a.result
}

func (q *hostQueue) awaitEnd() {
	q.t.Helper()
	_ = testenv.Receive(q.t, q.closed, "the end of queue %d", q.id)
}
