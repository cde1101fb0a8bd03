// Echoes over the null device with the mistake that its argument names, and prints the device's
// verdict.
#include <stdio.h>
#include <string.h>

#include "csrc/null/control.h"

extern const struct null_control null_control;

static const char *mistake;

static int makes(const char *name) { return !strcmp(mistake, name); }

static void echo(const struct baseline *server, const struct ibv_wc *wc)
{
	char *bytes = server->buffers + wc->wr_id * BASELINE_STRIDE;
	struct ibv_sge sge = {.addr = (uintptr_t)bytes, .length = wc->byte_len, .lkey = server->lkey};
	struct ibv_send_wr send = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND};
	struct ibv_recv_wr receive = {.wr_id = wc->wr_id, .sg_list = &sge, .num_sge = 1};
	struct ibv_send_wr *bad_send;
	struct ibv_recv_wr *bad_receive;
	struct ibv_qp *qp = server->qps[0];

	if (makes("key"))
		sge.lkey++;
	if (makes("corrupt"))
		bytes[NULL_MESSAGE - 1] ^= 1;
	if (!makes("unsignalled"))
		send.send_flags = IBV_SEND_SIGNALED;
	if (makes("empty-write"))
		ibv_post_send(qp, &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}, &bad_send);
	ibv_post_send(qp, &send, &bad_send);
	if (makes("send-twice"))
		ibv_post_send(qp, &send, &bad_send);
	if (!makes("no-repost"))
		ibv_post_recv(qp, &receive, &bad_receive);
	if (makes("repost-twice"))
		ibv_post_recv(qp, &receive, &bad_receive);
}

int main(int, char **args)
{
	struct baseline server;
	struct null_counters counters = {};
	struct ibv_wc wc;

	mistake = args[1];
	if (null_control.open_baseline(&server, 1))
		return 1;
	null_control.start(1);
	while (counters.echoed < 100 && !counters.fault[0] && ibv_poll_cq(server.cq, 1, &wc) == 1) {
		if (wc.opcode == IBV_WC_RECV)
			echo(&server, &wc);
		null_control.read(&counters);
	}
	printf("%lu echoed; %s", counters.echoed, counters.fault);
}
