// The C baseline, and the set-up that it shares with the thin cgo binding.
#include <sys/mman.h>

#include "null.h"

static inline int post_receive(const struct baseline *server, uint64_t id)
{
	struct ibv_sge sge = {
		.addr = (uintptr_t)server->buffers + id * BASELINE_STRIDE,
		.length = BASELINE_BUFFER,
		.lkey = server->lkey,
	};
	struct ibv_recv_wr wr = {.wr_id = id, .sg_list = &sge, .num_sge = 1};
	struct ibv_recv_wr *bad;

	return ibv_post_recv(server->qps[id / BASELINE_RECVS], &wr, &bad);
}

static int accept_one(struct baseline *server, struct ibv_pd *pd, struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr init = {
		.send_cq = server->cq,
		.recv_cq = server->cq,
		.qp_type = IBV_QPT_RC,
		.cap = {
			.max_send_wr = BASELINE_SENDS,
			.max_recv_wr = BASELINE_RECVS,
			.max_send_sge = 1,
			.max_recv_sge = 1,
			.max_inline_data = NULL_MESSAGE,
		},
	};
	int number = server->conns++;

	id->qp = ibv_create_qp(pd, &init);
	if (!id->qp)
		return errno;
	server->qps[number] = id->qp;
	for (int i = 0; i < BASELINE_RECVS; i++) {
		int error = post_receive(server, number * BASELINE_RECVS + i);

		if (error)
			return error;
	}
	return rdma_accept(id, &(struct rdma_conn_param){}) ? errno : 0;
}

static int open_queues(struct baseline *server, struct ibv_pd *pd, int conns)
{
	size_t size = (size_t)conns * BASELINE_RECVS * BASELINE_STRIDE;

	server->buffers = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	if (server->buffers == MAP_FAILED)
		return errno;
	server->lkey = ibv_reg_mr(pd, server->buffers, size, IBV_ACCESS_LOCAL_WRITE)->lkey;
	server->qps = zeroed(conns * sizeof *server->qps);
	server->conns = 0;
	server->cq = ibv_create_cq(&context, conns * (BASELINE_SENDS + BASELINE_RECVS), NULL, NULL, 0);
	return server->cq ? 0 : errno;
}

int open_baseline(struct baseline *server, int conns)
{
	struct sockaddr_in address = server_address();
	struct ibv_pd *pd = ibv_alloc_pd(&context);
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener;

	if (!channel)
		return errno;
	int error = open_queues(server, pd, conns);
	if (error)
		return error;
	rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP);
	rdma_bind_addr(listener, (struct sockaddr *)&address);
	rdma_listen(listener, conns);
	dial_peers(conns, RAW_PEER);
	while (server->conns < conns && !error) {
		struct rdma_cm_event *event = await_cm_event(channel);

		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
			error = accept_one(server, pd, event->id);
		rdma_ack_cm_event(event);
	}
	return error;
}

int run_c_loop(const struct baseline *server)
{
	uint8_t *sends = zeroed(server->conns);
	struct ibv_wc completions[BASELINE_POLL];
	struct ibv_sge sge = {};
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
	struct ibv_send_wr *bad;

	for (;;) {
		int n = ibv_poll_cq(server->cq, BASELINE_POLL, completions);

		for (const struct ibv_wc *wc = completions; wc < completions + n; wc++) {
			if (wc->status != IBV_WC_SUCCESS)
				return EIO;
			if (wc->opcode != IBV_WC_RECV)
				continue;
			uint64_t conn = wc->wr_id / BASELINE_RECVS;
			sge.addr = (uintptr_t)server->buffers + wc->wr_id * BASELINE_STRIDE;
			sge.length = wc->byte_len;
			sends[conn]++;
			wr.send_flags = IBV_SEND_INLINE | (sends[conn] % BASELINE_SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED);
			int error = ibv_post_send(server->qps[conn], &wr, &bad);
			if (error)
				return error;
			error = post_receive(server, wc->wr_id);
			if (error)
				return error;
		}
	}
}
