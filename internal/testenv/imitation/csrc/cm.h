// The files cm_*.c imitate librdmacm and the kernel's connection managers. Both ends of every
// connection are ids in this process. This header has what those files share.
#pragma once

#include <arpa/inet.h>

#include "imitation.h"

#pragma GCC visibility push(hidden)

// These are InfiniBand's reasons for a rejection.
enum { NOBODY_LISTENS = 8, STALE = 10, BY_APPLICATION = 28 };
// These times are exponents, as in ibv_qp_attr.timeout.
enum { ACK_DELAY = 15, DEFAULT_PATH_TIMEOUT = 17 };

struct id {
	struct rdma_cm_id cm;
	struct id *next, *next_listener, *peer;
	enum { IDLE, LISTENING, CONNECTING, REQUESTED, ACCEPTED, CONNECTED, CLOSING, CLOSED } state;
	// These are the id's QP and its read depths, as far as the handshake has settled them.
	uint32_t qp_number;
	uint8_t responder_resources, initiator_depth;
	// These describe the path. A request carries them to the acceptor.
	enum ibv_mtu mtu;
	uint8_t tos, path_timeout, retries;
	// ack_timeout is the option that was set on this id, or 0.
	uint8_t ack_timeout;
	struct ibv_ece own_ece, peers_ece;
	bool ipv6_only, told_of_disconnect, destroyed;
	// left_behind is set once the id's address has moved to another device.
	bool left_behind;
};

struct event {
	struct link link;
	struct rdma_cm_event cm;
	uint8_t data[UINT8_MAX];
};

// result turns 0 or an errno into what a call of librdmacm returns.
static inline int result(int error)
{
	errno = error;
	return error ? -1 : 0;
}

static inline struct sockaddr_in *local(struct id *id) { return &id->cm.route.addr.src_sin; }
static inline struct sockaddr_in *remote(struct id *id) { return &id->cm.route.addr.dst_sin; }

static inline bool is_loopback(const struct sockaddr_in *address)
{
	return ntohl(address->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

// cm_events.c
struct event_queue *events_of(struct rdma_event_channel *channel);
struct event *announce(struct id *id, enum rdma_cm_event_type type, int status);
struct queue take_unfetched(struct id *id);

// cm_id.c
struct id *new_id(struct rdma_event_channel *channel, void *id_context, enum rdma_port_space space);
void tie_to_device(struct id *id);
struct id *listener_on(uint16_t port, bool ipv4);

// cm_handshake.c
void reject(struct id *id, int reason, const void *data, uint8_t length);

#pragma GCC visibility pop
