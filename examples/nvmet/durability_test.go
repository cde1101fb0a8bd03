package main

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

// slowDisk stands in for a file's sync. Each shows the first block as it found it, and ends when it is given a result.
type slowDisk struct {
	began   chan []byte
	results chan error
}

func startOnSlowDisk(t *testing.T) (*slowDisk, *testHost, *hostQueue) {
	disk := &slowDisk{began: make(chan []byte, 8), results: make(chan error)}
	address, _ := startTarget(t, func(ns *namespace) {
		ns.syncer.sync = func() error {
			disk.began <- append([]byte(nil), ns.mem[:512]...)
			return <-disk.results
		}
	})
	t.Cleanup(func() { close(disk.results) })
	h, q := attach(t, address)
	return disk, h, q
}

// requireNoAnswerYet relies on answers coming in order: one that had been sent would come before this command's.
func (q *hostQueue) requireNoAnswerYet() {
	q.t.Helper()
	q.do(newCapsule(0x55, 1))
}

func TestAnAnswerWaitsForTheSyncAndReportsItsFailure(t *testing.T) {
	const forceUnitAccess = 0x40
	data := testenv.Pattern(1, 512)
	for name, submit := range map[string]func(*testHost, *hostQueue) (*hostQueue, uint16){
		"flush": func(_ *testHost, q *hostQueue) (*hostQueue, uint16) {
			q.must(writeAt(0, 512).carrying(data))
			return q, q.submit(flushAll())
		},
		"FUA in the capsule": func(_ *testHost, q *hostQueue) (*hostQueue, uint16) {
			return q, q.submit(writeAt(0, 512).with8(51, forceUnitAccess).carrying(data))
		},
		"FUA by READ": func(h *testHost, q *hostQueue) (*hostQueue, uint16) {
			return q, q.submit(h.offering(writeAt(0, 512).with8(51, forceUnitAccess), data))
		},
		"shutdown": func(h *testHost, q *hostQueue) (*hostQueue, uint16) {
			q.must(writeAt(0, 512).carrying(data))
			return h.admin, h.admin.submit(setConfig(0x464001))
		},
	} {
		for want, result := range map[uint16]error{0: nil, 0x280: syscall.EIO} {
			t.Run(name, func(t *testing.T) {
				disk, h, io := startOnSlowDisk(t)
				q, id := submit(h, io)
				assert.Equal(t, data, testenv.Receive(t, disk.began), "what the sync found")
				q.requireNoAnswerYet()
				disk.results <- result
				assert.Equal(t, want, q.await(id).code)
				if q == h.admin {
					assert.Equal(t, map[uint16]uint64{0: 8, 0x280: 2}[want], q.must(getProperty(0x1c))&^1, "done, or fatal")
				}
			})
		}
	}
}

func TestFlushesThatComeDuringASyncShareTheNext(t *testing.T) {
	disk, _, q := startOnSlowDisk(t)
	first := q.submit(flushAll())
	testenv.Receive(t, disk.began)
	data := testenv.Pattern(1, 512)
	q.must(writeAt(0, 512).carrying(data))
	later := []uint16{q.submit(flushAll()), q.submit(flushAll())}
	q.requireNoAnswerYet()

	disk.results <- nil
	assert.Zero(t, q.await(first).code)
	assert.Equal(t, data, testenv.Receive(t, disk.began))
	q.requireNoAnswerYet()
	disk.results <- nil
	assert.ElementsMatch(t, later, []uint16{testenv.Receive(t, q.answers).id, testenv.Receive(t, q.answers).id})
}

func TestNoFlushSucceedsAfterOneHasFailed(t *testing.T) {
	disk, h, q := startOnSlowDisk(t)
	assert.EqualValues(t, 1, h.get(h.admin, identify(1, 0), 4096)[525], "hosts are told to flush")
	assert.Zero(t, h.get(h.admin, getLog(2, 0, 512), 512)[0])
	id := q.submit(flushAll())
	testenv.Receive(t, disk.began)
	disk.results <- syscall.EIO
	assert.EqualValues(t, 0x280, q.await(id).code)
	assert.EqualValues(t, 0x280, h.openIO(2).do(flushAll()).code)
	assert.EqualValues(t, 4, h.get(h.admin, getLog(2, 0, 512), 512)[0], "the health log's warning")
}

func TestAHostThatOverfillsItsQueueLosesIt(t *testing.T) {
	_, h, q := startOnSlowDisk(t)
	for range 31 {
		q.submit(flushAll())
	}
	q.requireNoAnswerYet()
	q.submit(flushAll())
	q.submit(flushAll())
	q.awaitEnd()
	h.admin.must(keepAlive())
}
