// A client that keeps messages in flight on each connection and checks every echo.
//
// It prints "ready" when its window opens. When that closes it prints the echoes in it, its length and the CPU time
// used. For a lone message it then prints the median round trip and the 99.9th percentile. All times are in seconds.
#include <poll.h>
#include <time.h>
#include <unistd.h>

#include "echo.h"

enum { CONCURRENT_DIALS = 32, PATIENCE_MS = 30000, MAX_SAMPLES = 1 << 22 };

static enum { WARMING, MEASURING, DRAINING } phase;
static int in_flight;
static long outstanding, counted;
static double warm_up, length, phase_began, cpu_before;

// Only a lone message in flight is timed.
static float *round_trips;
static double last_echo;

static double read_clock(clockid_t clock)
{
	struct timespec t;

	clock_gettime(clock, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static double now(void) { return read_clock(CLOCK_MONOTONIC); }

static void await(int fd, const char *what)
{
	if (poll(&(struct pollfd){fd, POLLIN}, 1, PATIENCE_MS) == 0)
		die("no %s within %d s", what, PATIENCE_MS / 1000);
}

// A message's slot is used again only when its echo has come back.
static struct slot *send_slot(struct conn *conn, uint32_t number) { return &conn->slots[RECV_DEPTH + number % in_flight]; }

static void send_next(struct conn *conn)
{
	struct slot *slot = send_slot(conn, conn->sends);
	uint32_t stamp[] = {conn->id->qp->qp_num, conn->sends};

	memcpy(slot->bytes, stamp, sizeof stamp);
	memcpy(slot->bytes + conn->size - sizeof stamp, stamp, sizeof stamp);
	post_send(slot, conn->size, false);
	outstanding++;
}

static void count_echo(void)
{
	double at = now();

	if (phase == MEASURING) {
		if (round_trips && counted < MAX_SAMPLES)
			round_trips[counted] = at - last_echo;
		counted++;
		if (at - phase_began >= length) {
			printf("%ld %.9f %.9f\n", counted, at - phase_began, read_clock(CLOCK_PROCESS_CPUTIME_ID) - cpu_before);
			phase = DRAINING;
		}
	} else if (phase == WARMING && at - phase_began >= warm_up) {
		puts("ready");
		phase = MEASURING;
		cpu_before = read_clock(CLOCK_PROCESS_CPUTIME_ID);
		phase_began = at = now();
	}
	last_echo = at;
}

static void take_echo(const struct ibv_wc *wc)
{
	if (wc->status != IBV_WC_SUCCESS)
		die("a work request failed: %s", ibv_wc_status_str(wc->status));
	if (wc->opcode != IBV_WC_RECV)
		return;
	struct slot *slot = (struct slot *)wc->wr_id;
	struct conn *conn = slot->conn;

	if (conn->echoes == conn->sends || wc->byte_len != header + conn->size ||
	    memcmp(slot->bytes, send_slot(conn, conn->echoes)->bytes, conn->size))
		die("echo %u on QP %u is not what was sent", conn->echoes, wc->qp_num);
	conn->echoes++;
	outstanding--;
	count_echo();
	if (phase != DRAINING)
		send_next(conn);
	post_receive(slot);
}

static void connect_all(struct queues *queues, struct sockaddr *server, uint32_t size, struct conn **conns, int count)
{
	struct rdma_event_channel *cm;
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	require(cm = rdma_create_event_channel());
	for (int begun = 0, open = 0; open < count; rdma_ack_cm_event(event)) {
		for (; begun < count && begun - open < CONCURRENT_DIALS; begun++) {
			require(!rdma_create_id(cm, &id, NULL, datagrams ? RDMA_PS_UDP : RDMA_PS_TCP));
			require(!rdma_resolve_addr(id, NULL, server, PATIENCE_MS / 2));
		}
		await(cm->fd, "answer to a dial");
		require(!rdma_get_cm_event(cm, &event));
		switch (event->event) {
		case RDMA_CM_EVENT_ADDR_RESOLVED:
			require(!rdma_resolve_route(event->id, PATIENCE_MS / 2));
			break;
		case RDMA_CM_EVENT_ROUTE_RESOLVED:
			if (!queues->pd)
				open_queues(queues, event->id->verbs);
			new_conn(queues, event->id, size, RECV_DEPTH + in_flight);
			require(!rdma_connect(event->id, &(struct rdma_conn_param){.retry_count = 7, .rnr_retry_count = 7}));
			break;
		case RDMA_CM_EVENT_ESTABLISHED:
			conns[open] = event->id->context;
			if (datagrams) {
				require(conns[open]->path = ibv_create_ah(queues->pd, &event->param.ud.ah_attr));
				conns[open]->remote_qp = event->param.ud.qp_num;
			}
			open++;
			break;
		default:
			die("dial: %s, status %d", rdma_event_str(event->event), event->status);
		}
	}
}

static int by_value(const void *a, const void *b)
{
	float x = *(const float *)a, y = *(const float *)b;

	return (x > y) - (x < y);
}

static void print_percentiles(void)
{
	long samples = counted < MAX_SAMPLES ? counted : MAX_SAMPLES;

	qsort(round_trips, samples, sizeof *round_trips, by_value);
	printf("%.9f %.9f\n", round_trips[samples / 2], round_trips[samples * 999 / 1000]);
}

int run_client(char **args)
{
	int size = atoi(args[2]), count = atoi(args[3]);
	struct queues queues = {};
	struct conn **conns;

	in_flight = atoi(args[4]);
	warm_up = atof(args[5]);
	length = atof(args[6]);
	if (size < 16 || count < 1 || in_flight < 1 || in_flight > RECV_DEPTH)
		die("want a size of 16 or more, a connection or more, and 1 to %d messages in flight", RECV_DEPTH);
	require(conns = calloc(count, sizeof *conns));
	if (count * in_flight == 1)
		require(round_trips = calloc(MAX_SAMPLES, sizeof *round_trips));
	connect_all(&queues, parse_address(args[0], args[1]), size, conns, count);

	for (int c = 0; c < count; c++)
		for (int m = 0; m < in_flight; m++)
			for (int at = 0; at < size; at++)
				send_slot(conns[c], m)->bytes[at] = at + at / 251 + m;
	for (int m = 0; m < in_flight; m++)
		for (int c = 0; c < count; c++)
			send_next(conns[c]);
	phase_began = now();
	// A lost datagram would leave this polling for ever.
	if (datagrams)
		alarm(warm_up + length + PATIENCE_MS / 1000);
	while (outstanding) {
		if (datagrams) {
			empty_cq(queues.cq, take_echo);
			continue;
		}
		await(queues.channel->fd, "echo");
		take_completions(&queues, take_echo);
	}
	if (round_trips)
		print_percentiles();
	return 0;
}
