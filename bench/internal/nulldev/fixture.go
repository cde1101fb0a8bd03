//go:build cgo && linux

package nulldev

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdlib.h>
#include "fixture/control.h"

static const struct null_control *control;

static int load(void) {
	void *library = dlopen("libibverbs.so.1", RTLD_NOW);
	return library && (control = dlsym(library, "null_control"));
}
static void dial(int conns, int managed) { control->dial(conns, managed); }
static void start(int window) { control->start(window); }
static void mirror(void) { control->mirror(); }
static void stop(void) { control->stop(); }
static void read_counters(struct null_counters *into) { control->read(into); }
static int open_baseline(struct baseline *b, int conns, int separate_cqs) { return control->open_baseline(b, conns, separate_cqs); }
static int run_c_loop(struct baseline *b) { return control->run_c_loop(b); }
*/
import "C"

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"
)

type counters struct{ established, offered, echoed, mirrorNanos uint64 }

func loadFixture() error {
	if C.load() == 0 {
		return errors.New("the libibverbs.so.1 that the loader finds is not the null device")
	}
	return nil
}

func dial(conns int, managed bool) { C.dial(C.int(conns), cBool(managed)) }
func startTraffic(inFlight int)    { C.start(C.int(inFlight)) }
func mirror()                      { C.mirror() }
func stopTraffic()                 { C.stop() }

// readCounters fails once the server has broken a rule.
func readCounters() (counters, error) {
	var c C.struct_null_counters
	C.read_counters(&c)
	if c.fault[0] != 0 {
		return counters{}, errors.New(C.GoString(&c.fault[0]))
	}
	return counters{uint64(c.established), uint64(c.offered), uint64(c.echoed), uint64(c.mirror_ns)}, nil
}

func cBool(b bool) C.int {
	if b {
		return 1
	}
	return 0
}

// inC allocates outside Go's heap, for the life of the process.
func inC[T any]() *T {
	var value T
	return (*T)(C.calloc(1, C.size_t(unsafe.Sizeof(value))))
}

// openBaseline connects a baseline server, and returns its loop, which ends only by failing.
func openBaseline(s server, conns int) (run func() error, err error) {
	b := inC[C.struct_baseline]()
	if errno := C.open_baseline(b, C.int(conns), cBool(s == goLoop)); errno != 0 {
		return nil, fmt.Errorf("connect the baseline: %w", syscall.Errno(errno))
	}
	if s == goLoop {
		return func() error { return callPerVerb(b) }, nil
	}
	return func() error { return syscall.Errno(C.run_c_loop(b)) }, nil
}

// callPerVerb echoes as a program on a thin binding does, with four cgo calls a
// message. It allocates nothing, takes no lock and never sleeps.
func callPerVerb(b *C.struct_baseline) error {
	qps, buffers := unsafe.Slice(b.qps, b.conns), C.uint64_t(uintptr(unsafe.Pointer(b.buffers)))
	wc, sge := inC[C.struct_ibv_wc](), inC[C.struct_ibv_sge]()
	send, badSend := inC[C.struct_ibv_send_wr](), inC[*C.struct_ibv_send_wr]()
	recv, badRecv := inC[C.struct_ibv_recv_wr](), inC[*C.struct_ibv_recv_wr]()
	send.sg_list, send.num_sge, send.opcode, send.send_flags = sge, 1, C.IBV_WR_SEND, C.IBV_SEND_INLINE|C.IBV_SEND_SIGNALED
	recv.sg_list, recv.num_sge, sge.lkey = sge, 1, b.lkey

	complete := func(cq *C.struct_ibv_cq) bool {
		for {
			if n := C.ibv_poll_cq(cq, 1, wc); n != 0 {
				return n == 1 && wc.status == C.IBV_WC_SUCCESS
			}
		}
	}
	for complete(b.recv_cq) {
		qp := qps[wc.wr_id/C.BASELINE_RECVS]
		sge.addr, sge.length = buffers+wc.wr_id*C.BASELINE_STRIDE, wc.byte_len
		if errno := C.ibv_post_send(qp, send, badSend); errno != 0 {
			return syscall.Errno(errno)
		}
		recv.wr_id, sge.length = wc.wr_id, C.BASELINE_BUFFER
		if errno := C.ibv_post_recv(qp, recv, badRecv); errno != 0 {
			return syscall.Errno(errno)
		}
		if !complete(b.send_cq) {
			break
		}
	}
	return errors.New("a work request failed")
}
