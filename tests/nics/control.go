//go:build cgo && linux

package nics

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include "fixture/control.h"

static const struct control *control(void) { return dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "nic_control"); }
static void observe(struct observations *into) { control()->observe(into); }
static void inject(struct faults faults) { control()->inject(faults); }
static void fail_over(void) { control()->fail_over(); }
*/
import "C"

import "math/bits"

// observations is what the imitation has counted. fixture/control.h describes it, and faults.
type observations struct {
	pinned, pinsRefused, slowRNRQPs, relaxedRegions, requests, lastWQEEvents, blockedConnects, unsignalledBuffers, vectors int

	lastSinkKey, lastSinkAddress, eceQPs int

	madeQPs, openQPs, resetQPs, qpChanges, portQueries, unshieldedCalls int
}

type faults struct {
	staleRequests, mostQPs                                     int
	silentPort                                                 uint16
	portDown, addressGone, requestsLackDevice, lateDisconnects bool
	firstFrameStalls, sendsMeetReset, losesSharedReceive       bool
	readLosesPacket, jumboDialler, losesAcknowledgements       bool
	answersMeetReset                                           bool
}

func observe() observations {
	var seen C.struct_observations
	C.observe(&seen)
	return observations{
		int(seen.pinned), int(seen.pins_refused), int(seen.slow_rnr_qps), int(seen.relaxed_regions), int(seen.requests),
		int(seen.last_wqe_events), int(seen.blocked_connects), int(seen.unsignalled_buffers), bits.OnesCount64(uint64(seen.vectors)),
		int(seen.last_sink_key), int(seen.last_sink_address), int(seen.ece_qps),
		int(seen.made_qps), int(seen.open_qps), int(seen.reset_qps), int(seen.qp_changes), int(seen.port_queries), int(seen.unshielded_calls),
	}
}

func inject(f faults) {
	C.inject(C.struct_faults{
		stale_requests: C.int(f.staleRequests), silent_port: C.uint16_t(f.silentPort), address_gone: C.bool(f.addressGone),
		port_down: C.bool(f.portDown), requests_lack_device: C.bool(f.requestsLackDevice), late_disconnects: C.bool(f.lateDisconnects),
		first_frame_stalls: C.bool(f.firstFrameStalls), sends_meet_reset: C.bool(f.sendsMeetReset), loses_shared_receive: C.bool(f.losesSharedReceive),
		read_loses_packet: C.bool(f.readLosesPacket), jumbo_dialler: C.bool(f.jumboDialler), loses_acknowledgements: C.bool(f.losesAcknowledgements),
		answers_meet_reset: C.bool(f.answersMeetReset), most_qps: C.int(f.mostQPs),
	})
}

func failOver() { C.fail_over() }
