// A client that keeps messages in flight on each connection and checks every echo.
//
// It prints "ready" when its window opens. When that closes it prints the echoes in it, its length
// and the CPU time used. For a lone message it then prints the median round trip and the 99.9th
// percentile. All times are in seconds.
#include <poll.h>
#include <time.h>
#include <unistd.h>

#include "echo.h"

enum { CONCURRENT_DIALS = 32, TIMEOUT_MS = 30000, MAX_SAMPLES = 1 << 22 };

static enum { WARMING, MEASURING, DRAINING } phase;
static int in_flight;
// outstanding is the messages that await their echoes, and counted the echoes in the window.
static long outstanding, counted;
// These are in seconds.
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
	if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, TIMEOUT_MS) == 0)
		die("no %s within %d s", what, TIMEOUT_MS / 1000);
}

// A message's slot is used again only when its echo has come back.
static struct slot *send_slot(struct conn *conn, uint32_t number)
{
	return &conn->slots[RECV_DEPTH + number % in_flight];
}

// send_next stamps both ends of the next message with its QP and number, and sends it.
static void send_next(struct conn *conn)
{
	struct slot *slot = send_slot(conn, conn->sends);
	uint32_t stamp[] = {conn->id->qp->qp_num, conn->sends};

	memcpy(slot->bytes, stamp, sizeof stamp);
	memcpy(slot->bytes + conn->size - sizeof stamp, stamp, sizeof stamp);
	post_send(slot, conn->size, false);
	outstanding++;
}

// count_echo also moves from each phase to the next.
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
		at = now();
		phase_began = at;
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

	if (conn->echoes == conn->sends || wc->byte_len != header_size + conn->size ||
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
	struct rdma_event_channel *cm = must(rdma_create_event_channel());
	struct rdma_conn_param param = {.retry_count = MOST_RETRIES, .rnr_retry_count = MOST_RETRIES};
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;
	int begun = 0, open = 0;

	while (open < count) {
		for (; begun < count && begun - open < CONCURRENT_DIALS; begun++) {
			require(!rdma_create_id(cm, &id, NULL, datagrams ? RDMA_PS_UDP : RDMA_PS_TCP));
			require(!rdma_resolve_addr(id, NULL, server, TIMEOUT_MS / 2));
		}
		await(cm->fd, "answer to a dial");
		require(!rdma_get_cm_event(cm, &event));
		switch (event->event) {
		case RDMA_CM_EVENT_ADDR_RESOLVED:
			require(!rdma_resolve_route(event->id, TIMEOUT_MS / 2));
			break;
		case RDMA_CM_EVENT_ROUTE_RESOLVED:
			if (!queues->pd)
				open_queues(queues, event->id->verbs);
			new_conn(queues, event->id, size, RECV_DEPTH + in_flight);
			require(!rdma_connect(event->id, &param));
			break;
		case RDMA_CM_EVENT_ESTABLISHED:
			conns[open] = event->id->context;
			if (datagrams) {
				conns[open]->path = must(ibv_create_ah(queues->pd, &event->param.ud.ah_attr));
				conns[open]->remote_qp = event->param.ud.qp_num;
			}
			open++;
			break;
		default:
			die("dial: %s, status %d", rdma_event_str(event->event), event->status);
		}
		rdma_ack_cm_event(event);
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

// fill_messages gives each of a connection's messages its own bytes, in a pattern that does not
// repeat at a power of two.
static void fill_messages(struct conn *conn)
{
	for (int m = 0; m < in_flight; m++)
		for (uint32_t at = 0; at < conn->size; at++)
			send_slot(conn, m)->bytes[at] = at + at / 251 + m;
}

int run_client(char **args)
{
	int size = atoi(args[2]);
	int count = atoi(args[3]);
	struct queues queues = {};

	in_flight = atoi(args[4]);
	warm_up = atof(args[5]);
	length = atof(args[6]);
	if (size < 16 || count < 1 || in_flight < 1 || in_flight > RECV_DEPTH)
		die("want a size of 16 or more, a connection or more, and 1 to %d messages in flight", RECV_DEPTH);
	struct conn **conns = must(calloc(count, sizeof *conns));
	if (count * in_flight == 1)
		round_trips = must(calloc(MAX_SAMPLES, sizeof *round_trips));
	connect_all(&queues, parse_address(args[0], args[1]), size, conns, count);

	for (int c = 0; c < count; c++)
		fill_messages(conns[c]);
	for (int m = 0; m < in_flight; m++)
		for (int c = 0; c < count; c++)
			send_next(conns[c]);
	phase_began = now();
	// A lost datagram would leave this polling for ever.
	if (datagrams)
		alarm(warm_up + length + TIMEOUT_MS / 1000);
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
