// What the benchmark calls in the null device, besides verbs.
#pragma once

#include <infiniband/verbs.h>
#include <stdint.h>

enum {
	// NULL_MESSAGE is the size of every message, and NULL_PORT the port that the peers dial.
	NULL_MESSAGE = 64,
	NULL_PORT = 7471,

	// The baselines have the queues and buffers of a default raw connection.
	BASELINE_RECVS = 16,
	BASELINE_SENDS = 32,
	BASELINE_BUFFER = 4096,
	BASELINE_POLL = 32,
	BASELINE_SIGNAL_EVERY = BASELINE_SENDS / 4,
	// The extra cache line keeps the buffers from all competing for one cache set.
	BASELINE_STRIDE = BASELINE_BUFFER + 64,
};

// A RAW_PEER sends bare messages, and a MANAGED_PEER speaks the protocol of internal/wire. A
// PACKING_PEER is a managed peer that also sends and accepts packs, which are frames that hold
// several messages.
enum peer_kind { RAW_PEER, MANAGED_PEER, PACKING_PEER };

struct null_counters {
	uint64_t established; // the RC connections
	uint64_t offered;     // the messages that peers have had to send, whether delivered or not
	uint64_t echoed;      // the replies that were checked and found right
	char fault[200];      // the first rule that the server broke, or empty
};

// A baseline is an echo server on bare verbs. Its receive number n has the id n, belongs to
// qps[n / BASELINE_RECVS], and lies at buffers + n * BASELINE_STRIDE.
struct baseline {
	struct ibv_cq *cq;
	struct ibv_qp **qps;
	char *buffers;
	uint32_t lkey;
	int conns;
};

// The library exports one of these as null_control.
struct null_control {
	// dial has that many peers begin to connect to NULL_PORT. A process calls it once.
	void (*dial)(int conns, enum peer_kind kind);
	// start has the peer of every QP keep that many messages in flight, until stop is called.
	void (*start)(int window);
	void (*stop)(void);
	void (*read)(struct null_counters *);
	// open_baseline listens, dials and accepts. It returns 0 or an errno.
	int (*open_baseline)(struct baseline *, int conns);
	// run_c_loop echoes until the process ends. If it returns, the result is an errno.
	int (*run_c_loop)(const struct baseline *);
};
