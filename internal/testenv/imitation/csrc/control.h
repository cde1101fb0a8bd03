// What a test can see of the imitation, and do to it.
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct observations {
	int64_t pinned;       // the bytes of rings and regions
	int64_t pins_refused; // the calls that failed for the locked-memory limit
	int64_t relaxed_regions;
	int64_t requests;
	int64_t blocked_connects; // the connects that silent_port has held
	int64_t port_queries;

	int64_t made_qps;         // the QPs that were ever created
	int64_t open_qps;         // the QPs that have not been destroyed
	int64_t reset_qps;        // the open QPs that never left RESET
	int64_t slow_rnr_qps;     // the QPs whose peer was allowed to send while their RNR timer was 655 ms
	int64_t ece_qps;          // the QPs that were given all of the NIC's ECE options in time
	int64_t qp_changes;       // the calls of ibv_modify_qp
	int64_t unshielded_calls; // the calls that created or modified a QP while a signal could interrupt them

	int64_t last_wqe_events;
	int64_t unsignalled_buffers; // the sends from registered memory that asked for no completion
	// These are what the latest READ told its peer about its destination.
	int64_t last_sink_key, last_sink_address;
	// vectors has bit n set once a CQ with a channel has used completion vector n.
	uint64_t vectors;
};

struct faults {
	// The next stale_requests connect requests are rejected as stale.
	int stale_requests;
	// Unless most_qps is 0, the device has only that many QPs. It refuses more as invalid, as
	// Soft-RoCE does.
	int most_qps;
	bool port_down, address_gone;
	// Requests arrive as they do on a device whose GUID is 0.
	bool requests_lack_device;
	// No DISCONNECTED comes in time to explain a flush.
	bool late_disconnects;
	// A dialler's path has packets of 4,096 bytes, which the acceptor's port does not take.
	bool jumbo_dialler;
	// A SEND arrives, but completes only when a later request of another kind does.
	bool loses_acknowledgements;

	// The rest are habits of siw and Soft-RoCE, which rdmaloop allows for on every device of their
	// transport.

	// A connect to silent_port blocks for as long as this field names that port.
	uint16_t silent_port;
	// A dialler's first message stays unread until it sends another.
	bool first_frame_stalls;
	// A send finds its connection reset, and completes with a local QP operation error. A fatal
	// event follows.
	bool sends_meet_reset;
	// The answer to a READ finds its connection reset, which the answering QP reports as an invalid
	// request.
	bool answers_meet_reset;
	// A QP that fails takes one of its SRQ's receives with it.
	bool loses_shared_receive;
	// A READ of several packets succeeds with bytes missing, and its QP then fails.
	bool read_loses_packet;
};

// The library exports one of these as imitation_control.
struct control {
	void (*observe)(struct observations *);
	void (*inject)(struct faults);
	// fail_over moves the address to the other device of a bond. Listeners that are bound to the
	// address get ADDR_CHANGE, and no more requests.
	void (*fail_over)(void);
};
