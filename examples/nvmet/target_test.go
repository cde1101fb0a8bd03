package main

import (
	"bytes"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/internal/testenv/rig"
	"github.com/rdmaloop/rdmaloop/verbs"
)

const (
	testSize   = 2 << 20
	testBlocks = testSize / 512
)

// startTarget serves memory on two loops. prepare may change the namespace before any host sees it.
func startTarget(t *testing.T, prepare ...func(*namespace)) (address string, ns *namespace) {
	ns, err := newMemoryNamespace(testSize)
	require.NoError(t, err)
	t.Cleanup(func() { assert.Equal(t, ns.syncer.failed.Load(), ns.close() != nil) })
	loops := rig.NewGroup(t, 2, options{}.loopConfig())
	require.NoError(t, ns.register(loops.Loops(), 1))
	for _, change := range prepare {
		change(ns)
	}
	ln, err := newTarget(testNQN, ns, 4).listen(loops, testenv.ListenAddr())
	require.NoError(t, err)
	return ln.Addr().String(), ns
}

func text(field []byte) string { return strings.TrimRight(string(field), " \x00") }

func TestWhatIsWrittenIsReadBack(t *testing.T) {
	for name, prepare := range map[string]func(*namespace){
		"registered":    func(*namespace) {},
		"writes copied": func(ns *namespace) { ns.writesBack = true },
		"unregistered":  func(ns *namespace) { assert.NoError(t, ns.region.Close()); ns.region = nil },
	} {
		t.Run(name, func(t *testing.T) {
			address, ns := startTarget(t, prepare)
			h, q := attach(t, address)
			want := make([]byte, testSize)
			for i, size := range []int{1 << 20, 65 << 10, 4096, 512} {
				data, first := testenv.Pattern(i, size), uint64(testBlocks-size/512-3*i)
				write := h.offering(writeAt(first, size), data)
				if size <= 4096 {
					write = writeAt(first, size).carrying(data)
				}
				q.must(write)
				copy(want[first*512:], data)
				assert.True(t, bytes.Equal(data, h.read(q, first, size)), "%d bytes", size)
			}
			assert.True(t, bytes.Equal(want, ns.mem), "the whole namespace")
		})
	}
}

func TestHostsShareTheNamespaceOverFullQueues(t *testing.T) {
	address, _ := startTarget(t)
	hosts := []*testHost{newHost(t, address, "nqn.one"), newHost(t, address, "nqn.two")}
	var queues []*hostQueue
	for _, h := range hosts {
		h.enable(testNQN, 0)
		queues = append(queues, h.openIO(1), h.openIO(4))
	}
	assert.NotEqual(t, hosts[0].controller, hosts[1].controller)

	const each = 31
	data := testenv.Pattern(1, len(queues)*each*512)
	for block := range len(queues) * each {
		queues[block%len(queues)].submit(writeAt(uint64(block), 512).carrying(data[block*512:][:512]))
	}
	for _, q := range queues {
		// Connect was command 1.
		for id := uint16(2); id <= each+1; id++ {
			assert.Equal(t, answer{id: id, queue: q.id, head: id % 32}, q.await(id))
		}
	}
	assert.Equal(t, data, hosts[0].read(queues[0], 0, len(data)))

	require.NoError(t, hosts[0].admin.conn.Close())
	queues[0].awaitEnd()
	queues[1].awaitEnd()
	assert.Equal(t, data, hosts[1].read(queues[3], 0, len(data)), "the other host carries on")
}

func TestTheControllerDescribesItselfAndTheNamespace(t *testing.T) {
	address, ns := startTarget(t)
	h, _ := attach(t, address)
	page := h.get(h.admin, identify(1, 0), 4096)
	assert.Equal(t, h.controller, le.Uint16(page[78:]))
	assert.Equal(t, testNQN, text(page[768:1024]))
	assert.EqualValues(t, 8, page[77], "transfers of 1 MiB")
	assert.Zero(t, page[525], "memory has no write cache")

	assert.EqualValues(t, 1, le.Uint64(h.get(h.admin, identify(2, 0), 4096)), "the list of namespaces")
	assert.Zero(t, le.Uint64(h.get(h.admin, identify(2, 1), 4096)), "those after the first")
	page = h.get(h.admin, identify(0, 1), 4096)
	assert.EqualValues(t, testSize, le.Uint64(page)<<page[130])
	assert.Equal(t, append([]byte{3, 16, 0, 0}, ns.uuid[:]...), h.get(h.admin, identify(3, 1), 4096)[:20])

	assert.EqualValues(t, 127, uint16(h.admin.must(getProperty(0).with8(40, 1))), "the queues' depth")
	assert.EqualValues(t, 3<<16|3, h.admin.must(newCapsule(9, 0).with8(40, 7).with32(44, 63<<16|63)), "the number of queues")
}

func TestDiscoveryNamesTheSubsystem(t *testing.T) {
	address, _ := startTarget(t)
	h := newHost(t, address, "nqn.host")
	h.enable("nqn.2014-08.org.nvmexpress.discovery", 0)
	assert.EqualValues(t, 2, h.get(h.admin, identify(1, 0), 4096)[111])
	assert.EqualValues(t, 1, le.Uint64(h.get(h.admin, getLog(0x70, 0, 16), 16)[8:]), "the number of entries")

	entry := h.get(h.admin, getLog(0x70, 1024, 4096), 4096)
	assert.Equal(t, testNQN, text(entry[256:512]))
	assert.Equal(t, address, net.JoinHostPort(text(entry[512:768]), text(entry[32:64])))
	assert.Equal(t, make([]byte, 3072), entry[1024:], "past the log's end")

	q := h.dial(1)
	assert.EqualValues(t, 0x182, q.do(q.connectCommand().carrying(h.connectData(testNQN, h.controller))).code, "it has no I/O queues")
}

func TestAResetEndsTheIOQueuesAndKeepsTheData(t *testing.T) {
	address, _ := startTarget(t)
	h, q := attach(t, address)
	data := testenv.Pattern(1, 512)
	q.must(writeAt(7, 512).carrying(data))
	holdEvents := func() {
		for range 4 {
			h.admin.submit(newCapsule(0x0c, 0))
		}
		assert.EqualValues(t, 0x105, h.admin.do(newCapsule(0x0c, 0)).code, "one event request too many")
	}
	holdEvents()

	h.admin.must(setConfig(0))
	q.awaitEnd()
	for deadline := testenv.Context(t); h.admin.must(getProperty(0x1c)) != 0; {
		require.NoError(t, deadline.Err(), "the controller stays ready")
	}
	assert.EqualValues(t, 0xc, h.admin.do(h.into(identify(1, 0), 4096)).code)
	q = h.dial(1)
	connect := q.connectCommand().carrying(h.connectData(testNQN, h.controller))
	assert.EqualValues(t, 0xc, q.do(connect).code)

	h.admin.must(setConfig(0x460001))
	q.must(connect)
	assert.Equal(t, data, h.read(q, 7, 512))
	holdEvents()
}

func TestKeepAlivesHoldAControllerAndSilenceEndsIt(t *testing.T) {
	t.Parallel()
	address, _ := startTarget(t)
	timeout := time.Duration(testenv.Scale(2, 4)) * time.Second
	alive, silent := newHost(t, address, "nqn.alive"), newHost(t, address, "nqn.silent")
	silent.enable(testNQN, 0)
	silentIO := silent.openIO(1)
	alive.enable(testNQN, timeout)

	// The silent host's time starts later, so the other has outlived its own when that ends.
	start := time.Now()
	silent.admin.must(newCapsule(9, 0).with8(40, 0x0f).with32(44, uint32(timeout.Milliseconds()+100)))
	for deadline := testenv.Context(t); len(silent.admin.closed) == 0; time.Sleep(timeout / 50) {
		require.NoError(t, deadline.Err(), "the silent host is still served")
		alive.admin.must(keepAlive())
	}
	assert.Greater(t, time.Since(start), timeout)
	silentIO.awaitEnd()
	alive.openIO(1).must(flushAll())

	late := silent.dial(1)
	assert.EqualValues(t, 0x182, late.do(late.connectCommand().carrying(silent.connectData(testNQN, silent.controller))).code)
}

func TestTheTimeoutThatConnectNamesHolds(t *testing.T) {
	address, _ := startTarget(t)
	h := newHost(t, address, "nqn.host")
	q := h.dial(0)
	start := time.Now()
	q.submit(q.connectCommand().with32(48, 50).carrying(h.connectData(testNQN, 0xffff)))
	q.awaitEnd()
	assert.Less(t, time.Since(start), connectTimeout, "it was not the wait for Connect that ended it")
}

// This host's key is no fast registration, so some devices end its queue rather than revoke it. Linux's own is in tests/interop.
func TestTheAnswerRevokesTheHostsKeyIfItAsks(t *testing.T) {
	testenv.Require(t, verbs.CapSendInvalidate)
	address, _ := startTarget(t)
	h, q := attach(t, address)
	id := q.submit(h.into(readAt(0, 512), 512).with8(39, 0x4f))
	select {
	case err := <-q.closed:
		t.Log("the queue has ended:", err)
	case a := <-q.answers:
		require.Equal(t, id, a.id)
		// A WRITE may seem to succeed on iWARP, so the queue's end is the verdict.
		q.submit(h.into(readAt(0, 512), 512))
		q.awaitEnd()
	case <-testenv.Context(t).Done():
		require.Fail(t, "no answer and no end")
	}
}

// SPDK's host puts up to 4 KiB in the capsule on any queue.
func TestAnAdminCommandMayCarryAsMuchAsAWrite(t *testing.T) {
	const firmwareDownload, invalidOpcode = 0x11, 1
	address, _ := startTarget(t)
	h, _ := attach(t, address)
	download := newCapsule(firmwareDownload, 0).carrying(make([]byte, 4096))
	assert.EqualValues(t, invalidOpcode, h.admin.do(download).code)
	h.admin.must(keepAlive())
}

// SPDK's host reuses a queue's id without waiting for the target to notice the old queue's end.
func TestAQueueIDIsGivenAgainOnceItsOldQueueHasEnded(t *testing.T) {
	address, _ := startTarget(t)
	h, old := attach(t, address)
	successor := h.dial(old.id)
	connect := successor.submit(successor.connectCommand().carrying(h.connectData(testNQN, h.controller)))
	// Commands are taken in order, so this answer shows that the Connect has met the old queue.
	assert.EqualValues(t, 0xc, successor.do(flushAll()).code)

	require.NoError(t, old.conn.Close())
	require.Zero(t, successor.await(connect).code)
	successor.must(flushAll())
}
