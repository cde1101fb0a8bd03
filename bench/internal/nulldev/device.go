//go:build cgo && linux

package nulldev

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>
#include "../../../internal/testenv/imitation/csrc/null/control.h"

static const struct null_control *control;

static int load(void) {
	void *library = dlopen("libibverbs.so.1", RTLD_NOW);
	control = library ? dlsym(library, "null_control") : NULL;
	return control != NULL;
}
static void dial(int conns, enum peer_kind kind) { control->dial(conns, kind); }
static void start(int window) { control->start(window); }
static void stop(void) { control->stop(); }
static void read_counters(struct null_counters *into) { control->read(into); }
static int open_baseline(struct baseline *b, int conns) { return control->open_baseline(b, conns); }
static int run_c_loop(struct baseline *b) { return control->run_c_loop(b); }

// A binding passes handles as integers, which spares each call cgo's check of its pointers.
static int poll_cq(uintptr_t cq, int most, uintptr_t into) { return ibv_poll_cq((void *)cq, most, (void *)into); }
static int post_send(uintptr_t qp, uintptr_t wr) {
	struct ibv_send_wr *bad;
	return ibv_post_send((void *)qp, (void *)wr, &bad);
}
static int post_recv(uintptr_t qp, uintptr_t wr) {
	struct ibv_recv_wr *bad;
	return ibv_post_recv((void *)qp, (void *)wr, &bad);
}
*/
import "C"

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"
)

const (
	port                = C.NULL_PORT
	messageSize         = C.NULL_MESSAGE
	baselineRecvs       = C.BASELINE_RECVS
	baselineSends       = C.BASELINE_SENDS
	baselineBuffer      = C.BASELINE_BUFFER
	baselineStride      = C.BASELINE_STRIDE
	baselinePoll        = C.BASELINE_POLL
	baselineSignalEvery = C.BASELINE_SIGNAL_EVERY
)

// counters is what the device has counted. The header above describes the fields.
type counters struct{ established, offered, echoed uint64 }

func loadDevice() error {
	if C.load() == 0 {
		return errors.New("the libibverbs.so.1 that the loader finds is not the null device")
	}
	return nil
}

// dial has peers begin to connect, of the kind that the server expects.
func dial(conns int, s server) {
	kind := C.enum_peer_kind(C.RAW_PEER)
	switch s {
	case managed, twoLoops:
		kind = C.MANAGED_PEER
	case packed:
		kind = C.PACKING_PEER
	}
	C.dial(C.int(conns), kind)
}

func startTraffic(inFlight int) { C.start(C.int(inFlight)) }
func stopTraffic()              { C.stop() }

// readCounters fails once the server has broken a rule.
func readCounters() (counters, error) {
	var c C.struct_null_counters
	C.read_counters(&c)
	if c.fault[0] != 0 {
		return counters{}, errors.New(C.GoString(&c.fault[0]))
	}
	return counters{established: uint64(c.established), offered: uint64(c.offered), echoed: uint64(c.echoed)}, nil
}

// inC allocates outside Go's heap, for the life of the process.
func inC[T any]() *T {
	var value T
	return (*T)(C.calloc(1, C.size_t(unsafe.Sizeof(value))))
}

// openBaseline connects a baseline server, and returns its loop, which ends only by failing.
func openBaseline(s server, conns int) (run func() error, err error) {
	b := inC[C.struct_baseline]()
	if errno := C.open_baseline(b, C.int(conns)); errno != 0 {
		return nil, fmt.Errorf("connect the baseline: %w", syscall.Errno(errno))
	}
	if s == binding {
		return func() error { return callPerVerb(b) }, nil
	}
	return func() error { return syscall.Errno(C.run_c_loop(b)) }, nil
}

func addressOf[T any](inC *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(inC))) }

// callPerVerb is the C loop's algorithm on a thin binding, with a cgo call for each verb.
// It allocates nothing, takes no lock and never sleeps.
func callPerVerb(b *C.struct_baseline) error {
	qps := unsafe.Slice(b.qps, b.conns)
	sends := make([]uint8, b.conns)
	completions := inC[[C.BASELINE_POLL]C.struct_ibv_wc]()
	sge := inC[C.struct_ibv_sge]()
	sge.lkey = b.lkey
	reply := inC[C.struct_ibv_send_wr]()
	*reply = C.struct_ibv_send_wr{sg_list: sge, num_sge: 1, opcode: C.IBV_WR_SEND}
	receive := inC[C.struct_ibv_recv_wr]()
	*receive = C.struct_ibv_recv_wr{sg_list: sge, num_sge: 1}
	for {
		for i := range C.poll_cq(addressOf(b.cq), C.BASELINE_POLL, addressOf(completions)) {
			done := &completions[i]
			if done.status != C.IBV_WC_SUCCESS {
				return syscall.EIO
			}
			if done.opcode != C.IBV_WC_RECV {
				continue
			}
			conn := done.wr_id / C.BASELINE_RECVS
			qp := addressOf(qps[conn])
			sge.addr = addressOf(b.buffers) + done.wr_id*C.BASELINE_STRIDE
			sge.length = done.byte_len
			reply.send_flags = C.IBV_SEND_INLINE
			sends[conn]++
			if sends[conn]%C.BASELINE_SIGNAL_EVERY == 0 {
				reply.send_flags |= C.IBV_SEND_SIGNALED
			}
			if errno := C.post_send(qp, addressOf(reply)); errno != 0 {
				return syscall.Errno(errno)
			}
			sge.length = C.BASELINE_BUFFER
			receive.wr_id = done.wr_id
			if errno := C.post_recv(qp, addressOf(receive)); errno != 0 {
				return syscall.Errno(errno)
			}
		}
	}
}
