// The data path of the null device, which plays a RoCE NIC and every peer behind it.
//
// The benchmark's figures include the cost of datapath.c, and its C baseline is baseline.c. A
// change to either, or to the layout of these structs, moves those figures.
#pragma once

#include <sched.h>

#include "../imitation.h"
#include "control.h"

#pragma GCC visibility push(hidden)

#define unlikely(condition) __builtin_expect(!!(condition), 0)

enum {
	DOMAINS = 2,
	UD_HEADER = 40,
	// Datagrams come from this QP. PEER_IP is 192.0.2.2.
	PEER_QP = 0x4242,
	PEER_IP = 0xc0000202,

	// These come from the managed protocol in internal/wire. PEER_WINDOW is the receive window of a
	// dialler with default settings.
	FRAME_HEADER = 8,
	PEER_WINDOW = 32,
	CONTROL_WINDOW = 4,
	// In a pack each message follows its length, which takes two bytes.
	PACKED_MESSAGE = 2 + NULL_MESSAGE,
	LARGEST_PACK = 16,
};

struct receive {
	uint64_t id;
	uint8_t *bytes;
};

// receives is a ring. head and tail only grow, and mask turns them into indexes.
struct receives {
	struct receive *ring;
	uint32_t head, tail, mask, depth;
};

// A domain is the lock and the counters that the queues of one PD share. Each loop of a group has
// its own PD, so two loops do not contend.
struct domain {
	_Alignas(64) int lock;
	uint64_t offered, echoed;
};

struct send_completion {
	uint64_t id;
	struct qp *qp;
	uint32_t frees_up_to;
};

struct cq {
	struct ibv_cq verbs;
	struct domain *domain;
	// The ring holds only the completions of sends. Those of receives are made as they are polled.
	struct send_completion *ring;
	uint32_t head, tail, mask;
	bool armed;
	// These are the QPs whose peers have something to send. Polls serve them in rotation.
	struct qp *first_ready, *last_ready;
	struct cq *next;
	struct cq_event event;
};

struct srq {
	struct ibv_srq verbs;
	struct receives receives;
	// awaited is set while a message waits for a receive.
	bool awaited;
};

// A qp is a queue pair together with the peer at its other end.
struct qp {
	struct ibv_qp verbs;
	struct domain *domain;
	struct qp *next_ready;
	// receives points to own, or to the ring of the SRQ.
	struct receives *receives, own;
	// The peer's messages are numbered. Those below offered exist, those below delivered have been
	// received, and those below echoed have come back.
	uint32_t offered, delivered, echoed;
	// sends counts the sends that were posted, and freed those whose slots are free again.
	uint32_t sends, freed, send_depth;
	uint16_t max_inline;
	// header_size is the bytes before a received message: FRAME_HEADER, UD_HEADER or 0.
	uint8_t header_size;
	bool ready, signal_all;

	// This is the peer's side of the managed protocol. credits and control_credits count the frames
	// that the peer may still send. owed and control_owed count the credits that it has yet to
	// return to the server.
	bool wants_control, packs;
	uint8_t control_credits, control_owed;
	uint32_t credits, owed;

	uint8_t ud_header[UD_HEADER];
	struct qp *next;
};

struct region {
	uint64_t start, end;
};

struct device {
	struct domain domains[DOMAINS];
	// While running is set, a peer answers each echo with another message.
	bool running;
	// pack_room is the bytes that a receive needs beyond those of one message.
	uint32_t pack_room;
	struct null_counters counters;
	struct cq *cqs;
	struct qp *qps;
	// A key is an index into regions.
	uint32_t last_key;
	struct region regions[MAX_REGIONS];
};

extern struct device device;

static inline struct domain *domain_of(const struct ibv_pd *pd) { return &device.domains[pd->handle % DOMAINS]; }

// Each verb of the data path takes one spin lock, as it does in a real driver.
static inline void lock_domain(struct domain *domain)
{
	while (unlikely(__atomic_exchange_n(&domain->lock, 1, __ATOMIC_ACQUIRE)))
		sched_yield();
}

static inline void unlock_domain(struct domain *domain) { __atomic_store_n(&domain->lock, 0, __ATOMIC_RELEASE); }

// device.c. Both need a domain's lock.
// fault records that the server has broken a rule, and returns EINVAL.
__attribute__((cold, format(printf, 1, 2))) int fault(const char *format, ...);
// fire raises the event of an armed CQ.
__attribute__((cold)) void fire(struct cq *cq);

// datapath.c
// open_managed makes the QP's peer a managed one. It needs the device's lock.
void open_managed(struct qp *qp, uint32_t credits, bool packs);
void start_peers(int window);

// peers.c
void dial_peers(int conns, enum peer_kind kind);
struct sockaddr_in server_address(void);
// await_cm_event blocks until the channel has an event, which the caller acknowledges.
struct rdma_cm_event *await_cm_event(struct rdma_event_channel *channel);

// baseline.c
int open_baseline(struct baseline *server, int conns);
int run_c_loop(const struct baseline *server);

#pragma GCC visibility pop
