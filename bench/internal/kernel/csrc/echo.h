// What the C echo server and the C client share.
#pragma once

#include <errno.h>
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	RECV_DEPTH = 16,
	// This leaves room for unsignalled sends whose acknowledgements lag behind the peer's replies.
	SEND_DEPTH = 128,
	SIGNAL_EVERY = 8,
	INLINE_SIZE = 64,
	POLL_BATCH = 32,
	ACK_EVERY = 128,
	CQ_ENTRIES = 16383,
	// As an RNR retry count, this means to retry without end.
	MOST_RETRIES = 7,
};

#define die(...) (fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(1))
// These end the process if a call has failed. must returns the call's pointer, and require_no_errno
// is for a call that returns an errno.
#define require(succeeded) ((succeeded) ? (void)0 : die("%s: %s", #succeeded, strerror(errno)))
#define require_no_errno(call) require(!(errno = call))
#define must(call) ({ __auto_type made = call; if (!made) die("%s: %s", #call, strerror(errno)); made; })

// With datagrams both ends poll without pause.
extern bool datagrams;
// header_size is the bytes that come before a received message.
extern uint32_t header_size;

// queues is what all connections share.
struct queues {
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	// unacked counts the events of the channel that have not been acknowledged.
	unsigned unacked;
};

struct conn;

// A slot is one message's worth of registered memory. Its address is the id of its work requests.
struct slot {
	struct conn *conn;
	uint8_t *bytes;
};

struct conn {
	struct rdma_cm_id *id;
	uint32_t size, lkey, sends, echoes;
	// These say where datagrams go.
	struct ibv_ah *path;
	uint32_t remote_qp;
	struct slot slots[];
};

struct sockaddr *parse_address(const char *host, const char *port);
void open_queues(struct queues *queues, struct ibv_context *device);
// new_conn makes a QP and its slots, and posts the first RECV_DEPTH of them as receives.
struct conn *new_conn(struct queues *queues, struct rdma_cm_id *id, uint32_t size, int slots);
void post_receive(struct slot *slot);
// post_send asks for a completion every few sends. With signal it asks for one that names the slot.
void post_send(struct slot *slot, uint32_t length, bool signal);
void empty_cq(struct ibv_cq *cq, void (*handle)(const struct ibv_wc *));
// take_completions answers an event on the channel: it rearms the CQ and empties it.
void take_completions(struct queues *queues, void (*handle)(const struct ibv_wc *));

// These take the arguments that follow rc or ud.
int run_server(char **args);
int run_client(char **args);
