// The queues and connections that the server and the client both use, and main.
#include "echo.h"

bool datagrams;
uint32_t header_size;

struct sockaddr *parse_address(const char *host, const char *port)
{
	struct addrinfo *found;
	int error = getaddrinfo(host, port, NULL, &found);

	if (error)
		die("%s: %s", host, gai_strerror(error));
	return found->ai_addr;
}

void open_queues(struct queues *queues, struct ibv_context *device)
{
	queues->pd = must(ibv_alloc_pd(device));
	queues->channel = must(ibv_create_comp_channel(device));
	queues->cq = must(ibv_create_cq(device, CQ_ENTRIES, NULL, queues->channel, 0));
	require_no_errno(ibv_req_notify_cq(queues->cq, 0));
}

struct conn *new_conn(struct queues *queues, struct rdma_cm_id *id, uint32_t size, int slots)
{
	struct ibv_qp_init_attr init = {
		.send_cq = queues->cq,
		.recv_cq = queues->cq,
		.qp_type = id->qp_type,
		.cap = {
			.max_send_wr = SEND_DEPTH,
			.max_recv_wr = RECV_DEPTH,
			.max_send_sge = 1,
			.max_recv_sge = 1,
			.max_inline_data = INLINE_SIZE,
		},
	};
	size_t stride = header_size + size;
	struct conn *conn = must(calloc(1, sizeof *conn + slots * sizeof *conn->slots));
	void *bytes;

	require(!rdma_create_qp(id, queues->pd, &init));
	conn->id = id;
	conn->size = size;
	id->context = conn;
	require_no_errno(posix_memalign(&bytes, 4096, slots * stride));
	struct ibv_mr *mr = must(ibv_reg_mr(queues->pd, bytes, slots * stride, IBV_ACCESS_LOCAL_WRITE));
	conn->lkey = mr->lkey;
	for (int i = 0; i < slots; i++) {
		conn->slots[i] = (struct slot){.conn = conn, .bytes = (uint8_t *)bytes + i * stride + header_size};
		if (i < RECV_DEPTH)
			post_receive(&conn->slots[i]);
	}
	return conn;
}

void post_receive(struct slot *slot)
{
	struct ibv_sge sge = {
		.addr = (uintptr_t)slot->bytes - header_size,
		.length = header_size + slot->conn->size,
		.lkey = slot->conn->lkey,
	};
	struct ibv_recv_wr wr = {.wr_id = (uintptr_t)slot, .sg_list = &sge, .num_sge = 1};
	struct ibv_recv_wr *bad;

	require_no_errno(ibv_post_recv(slot->conn->id->qp, &wr, &bad));
}

void post_send(struct slot *slot, uint32_t length, bool signal)
{
	struct ibv_sge sge = {.addr = (uintptr_t)slot->bytes, .length = length, .lkey = slot->conn->lkey};
	struct ibv_send_wr wr = {
		.wr_id = signal ? (uintptr_t)slot : 0,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_SEND,
	};
	struct ibv_send_wr *bad;

	if (datagrams) {
		wr.wr.ud.ah = slot->conn->path;
		wr.wr.ud.remote_qpn = slot->conn->remote_qp;
		wr.wr.ud.remote_qkey = RDMA_UDP_QKEY;
	}
	if (length <= INLINE_SIZE)
		wr.send_flags |= IBV_SEND_INLINE;
	slot->conn->sends++;
	if (slot->conn->sends % SIGNAL_EVERY == 0 || signal)
		wr.send_flags |= IBV_SEND_SIGNALED;
	require_no_errno(ibv_post_send(slot->conn->id->qp, &wr, &bad));
}

void empty_cq(struct ibv_cq *cq, void (*handle)(const struct ibv_wc *))
{
	struct ibv_wc completions[POLL_BATCH];
	int n;

	while ((n = ibv_poll_cq(cq, POLL_BATCH, completions)) > 0)
		for (int i = 0; i < n; i++)
			handle(&completions[i]);
	require(n == 0);
}

void take_completions(struct queues *queues, void (*handle)(const struct ibv_wc *))
{
	struct ibv_cq *cq;
	void *context;

	require(!ibv_get_cq_event(queues->channel, &cq, &context));
	queues->unacked++;
	if (queues->unacked == ACK_EVERY) {
		ibv_ack_cq_events(cq, ACK_EVERY);
		queues->unacked = 0;
	}
	// Arming late keeps a system call off the reply's path, and spares a busy server most events.
	empty_cq(cq, handle);
	require_no_errno(ibv_req_notify_cq(cq, 0));
	empty_cq(cq, handle);
}

int main(int count, char **args)
{
	setlinebuf(stdout);
	datagrams = count > 2 && !strcmp(args[2], "ud");
	header_size = datagrams ? sizeof(struct ibv_grh) : 0;
	if (count == 6 && !strcmp(args[1], "server"))
		return run_server(args + 3);
	if (count == 10 && !strcmp(args[1], "client"))
		return run_client(args + 3);
	die("usage: echo server rc|ud HOST PORT SIZE\n"
	    "       echo client rc|ud HOST PORT SIZE CONNS IN_FLIGHT WARM_UP_SECONDS SECONDS");
}
