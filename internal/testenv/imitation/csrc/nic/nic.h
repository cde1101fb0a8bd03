// The data path of the imitated NICs. It moves bytes between two RC QPs of this process as soon as
// a request is posted, under one lock, with the habits of the driver that $IMITATE names. It has no
// datagrams.
#pragma once

#include "../imitation.h"

#pragma GCC visibility push(hidden)

// mlx5 can put a message of up to this many bytes in its completion.
enum { IN_COMPLETION = 32 };

// A request is a send or a receive, as it was copied when it was posted.
struct request {
	struct link link;
	struct ibv_send_wr wr;
	// number counts the QP's sends from 1. It is 0 for a receive.
	uint64_t number;
	bool is_inline;
	struct ibv_sge sges[];
};

// A deferred_copy holds bytes that travel in a completion. The poll copies them to their address
// without checking any key (mlx5/qp.c: copy_to_scat).
struct deferred_copy {
	uint8_t bytes[IN_COMPLETION];
	uint8_t *to;
	size_t length;
};

struct cq {
	struct ibv_cq verbs;
	struct queue completions;
	struct cq_event event;
	bool armed;
	// crashes_at_poll is set once a QP on an SRQ has failed, if the driver cannot flush such a QP.
	bool crashes_at_poll;
};

struct srq {
	struct ibv_srq verbs;
	struct queue receives;
	int depth, sges, limit;
	// to_lose counts the receives that will vanish as soon as they are posted.
	int to_lose;
};

struct qp {
	struct ibv_qp verbs;
	struct qp_setup *setup;
	struct qp *next;
	struct ibv_qp_cap cap;
	struct queue sends, receives;
	// unacknowledged holds the sends that have arrived, but whose acknowledgement was lost.
	struct queue unacknowledged;
	// A send keeps its slot until its completion, or a later one, has been polled.
	uint64_t posted, freed;
	bool signal_all;
};

static inline struct qp *peer_of(const struct qp *qp) { return (struct qp *)qp->setup->peer; }
static inline struct srq *srq_of(const struct qp *qp) { return (struct srq *)qp->verbs.srq; }

static inline uint64_t length_of(const struct ibv_sge *sges, int count)
{
	uint64_t length = 0;

	for (int i = 0; i < count; i++)
		length += sges[i].length;
	return length;
}

// All of these need the device's lock.

// memory.c
// reach returns the bytes that a key of that PD grants, or null.
uint8_t *reach(struct ibv_pd *pd, uint32_t key, uint64_t address, uint64_t length, unsigned access);

// queues.c complete ends and frees the request. copy is null unless the completion carries the
// request's bytes.
void complete(struct qp *qp, struct request *request, struct ibv_wc wc, const struct deferred_copy *copy);

// transfer.c
// advance carries out a QP's sends until one has to wait.
void advance(struct qp *qp);

#pragma GCC visibility pop
