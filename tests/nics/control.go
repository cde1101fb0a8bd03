//go:build cgo && linux

package nics

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include "../../internal/testenv/imitation/csrc/control.h"

static const struct control *control(void) { return dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "imitation_control"); }
static void observe(struct observations *into) { control()->observe(into); }
static void inject(struct faults faults) { control()->inject(faults); }
static void fail_over(void) { control()->fail_over(); }
*/
import "C"

import "math/bits"

// observations is what the imitation has counted. The header above describes each field, except
// that vectors is a count here.
type observations struct {
	pinned, pinsRefused, relaxedRegions    int
	requests, blockedConnects, portQueries int
	madeQPs, openQPs, resetQPs             int
	slowRNRQPs, eceQPs                     int
	qpChanges, unshieldedCalls             int
	lastWQEEvents, unsignalledBuffers      int
	lastSinkKey, lastSinkAddress, vectors  int
}

// faults says how the imitation is to misbehave. The header above describes each field.
type faults struct {
	staleRequests, mostQPs                                     int
	silentPort                                                 uint16
	portDown, addressGone, requestsLackDevice, lateDisconnects bool
	jumboDialler, losesAcknowledgements, firstFrameStalls      bool
	sendsMeetReset, answersMeetReset                           bool
	losesSharedReceive, readLosesPacket                        bool
}

func observe() observations {
	var seen C.struct_observations
	C.observe(&seen)
	return observations{
		pinned:             int(seen.pinned),
		pinsRefused:        int(seen.pins_refused),
		relaxedRegions:     int(seen.relaxed_regions),
		requests:           int(seen.requests),
		blockedConnects:    int(seen.blocked_connects),
		portQueries:        int(seen.port_queries),
		madeQPs:            int(seen.made_qps),
		openQPs:            int(seen.open_qps),
		resetQPs:           int(seen.reset_qps),
		slowRNRQPs:         int(seen.slow_rnr_qps),
		eceQPs:             int(seen.ece_qps),
		qpChanges:          int(seen.qp_changes),
		unshieldedCalls:    int(seen.unshielded_calls),
		lastWQEEvents:      int(seen.last_wqe_events),
		unsignalledBuffers: int(seen.unsignalled_buffers),
		lastSinkKey:        int(seen.last_sink_key),
		lastSinkAddress:    int(seen.last_sink_address),
		vectors:            bits.OnesCount64(uint64(seen.vectors)),
	}
}

// inject replaces the faults that are in force.
func inject(f faults) {
	C.inject(C.struct_faults{
		stale_requests:         C.int(f.staleRequests),
		most_qps:               C.int(f.mostQPs),
		silent_port:            C.uint16_t(f.silentPort),
		port_down:              C.bool(f.portDown),
		address_gone:           C.bool(f.addressGone),
		requests_lack_device:   C.bool(f.requestsLackDevice),
		late_disconnects:       C.bool(f.lateDisconnects),
		jumbo_dialler:          C.bool(f.jumboDialler),
		loses_acknowledgements: C.bool(f.losesAcknowledgements),
		first_frame_stalls:     C.bool(f.firstFrameStalls),
		sends_meet_reset:       C.bool(f.sendsMeetReset),
		answers_meet_reset:     C.bool(f.answersMeetReset),
		loses_shared_receive:   C.bool(f.losesSharedReceive),
		read_loses_packet:      C.bool(f.readLosesPacket),
	})
}

// failOver moves the host's address to another device, as a bond does.
func failOver() { C.fail_over() }
