// The peers' side of the handshake. One thread dials them all through the imitated CM, as any
// client would. It sleeps once they are connected, and datapath.c plays their traffic.
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>

#include "null.h"

enum { CONCURRENT_DIALS = 64, RETRIES = 6, ENDLESS_RNR_RETRIES = 7 };

// These give the layout of a hello and of a refusal, as in internal/wire.
enum { HELLO_SIZE = 20, HELLO_PREFIX = 6, HELLO_FEATURES = 9, HELLO_WINDOW = 10, REFUSAL_HEADER = 7 };
enum { LONG_TRANSFERS = 1, PACKING = 8 };

// This hello offers version 1, frames of 8 KiB and messages of 64 MiB. It has no user data.
static uint8_t hello[HELLO_SIZE] = {
	'R', 'D', 'L', 'H', 1, 1, HELLO_SIZE,
	[HELLO_FEATURES] = LONG_TRANSFERS, [HELLO_WINDOW + 1] = PEER_WINDOW, [14] = 0x20, [16] = 4,
};

static enum peer_kind peer_kind;
static int dials_left;

struct sockaddr_in server_address(void)
{
	return (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(NULL_PORT), .sin_addr = {htonl(HOST_IP)}};
}

struct rdma_cm_event *await_cm_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event;

	while (rdma_get_cm_event(channel, &event))
		poll(&(struct pollfd){.fd = channel->fd, .events = POLLIN}, 1, -1);
	return event;
}

// The imitated CM resolves at once, so dial_next does not wait for the events that say so.
static void dial_next(struct rdma_event_channel *channel)
{
	struct sockaddr_in server = server_address();
	struct rdma_conn_param param = {
		.private_data = hello,
		.private_data_len = peer_kind == RAW_PEER ? 0 : sizeof hello,
		.retry_count = RETRIES,
		.rnr_retry_count = ENDLESS_RNR_RETRIES,
		.qp_num = OUTSIDE_QP,
	};
	struct rdma_cm_id *id;

	if (!dials_left)
		return;
	dials_left--;
	rdma_create_id(channel, &id, NULL, RDMA_PS_TCP);
	rdma_resolve_addr(id, NULL, (struct sockaddr *)&server, 0);
	rdma_resolve_route(id, 0);
	id->route.addr.src_sin.sin_addr.s_addr = htonl(PEER_IP);
	rdma_connect(id, &param);
}

static void take_response(const struct rdma_conn_param *response)
{
	LOCKED;
	const uint8_t *theirs = response->private_data;
	struct qp_setup *server = qp_numbered(response->qp_num);
	bool packs = peer_kind == PACKING_PEER;

	device.counters.established++;
	if (peer_kind == RAW_PEER || !server)
		return;
	if (memcmp(theirs, hello, HELLO_PREFIX))
		fault("the server's hello is not that of version 1");
	else if (packs && !(theirs[HELLO_FEATURES] & PACKING))
		fault("the server does not offer packing");
	else
		open_managed((struct qp *)server->verbs, theirs[HELLO_WINDOW] << 8 | theirs[HELLO_WINDOW + 1], packs);
}

static void take_rejection(const struct rdma_conn_param *rejection)
{
	LOCKED;
	const char *reason = (const char *)rejection->private_data + REFUSAL_HEADER;

	if (*reason)
		fault("the server rejected a peer: %.*s", rejection->private_data_len - REFUSAL_HEADER, reason);
	else
		fault("the server rejected a peer: is the locked-memory limit (ulimit -l) too low for these connections?");
}

static void take_disconnect(void)
{
	LOCKED;
	fault("the server disconnected a peer before the end of the run");
}

static void *run_peers(void *channel)
{
	for (int i = 0; i < CONCURRENT_DIALS; i++)
		dial_next(channel);
	for (;;) {
		struct rdma_cm_event *event = await_cm_event(channel);

		if (event->event == RDMA_CM_EVENT_CONNECT_RESPONSE) {
			take_response(&event->param.conn);
			rdma_establish(event->id);
			dial_next(channel);
		} else if (event->event == RDMA_CM_EVENT_REJECTED) {
			take_rejection(&event->param.conn);
		} else if (event->event == RDMA_CM_EVENT_DISCONNECTED) {
			take_disconnect();
		}
		rdma_ack_cm_event(event);
	}
	return NULL;
}

void dial_peers(int conns, enum peer_kind kind)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	pthread_t thread;

	dials_left = conns;
	peer_kind = kind;
	if (kind == PACKING_PEER) {
		hello[HELLO_FEATURES] |= PACKING;
		device.pack_room = (LARGEST_PACK - 1) * PACKED_MESSAGE;
	}
	if (!channel || pthread_create(&thread, NULL, run_peers, channel))
		crash("the peers' thread could not start");
}
