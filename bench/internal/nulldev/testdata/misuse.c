// Echoes over the null device with the mistake that its argument names, and prints the device's verdict.
#include <stdio.h>
#include <string.h>

#include "fixture/control.h"

extern const struct null_control null_control;

int main(int, char **args)
{
	const char *mistake = args[1];
	struct baseline server;
	struct null_counters counters = {};
	struct ibv_wc wc;

	if (null_control.open_baseline(&server, 1))
		return 1;
	null_control.start(1);
	while (counters.echoed < 100 && !counters.fault[0] && ibv_poll_cq(server.cq, 1, &wc) == 1) {
		if (wc.opcode != IBV_WC_RECV)
			continue;
		char *bytes = server.buffers + wc.wr_id * BASELINE_STRIDE;
		struct ibv_sge sge = {(uintptr_t)bytes, wc.byte_len, server.lkey + !strcmp(mistake, "key")};
		struct ibv_send_wr send = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad_send;
		struct ibv_recv_wr receive = {.wr_id = wc.wr_id, .sg_list = &sge, .num_sge = 1}, *bad_receive;

		bytes[NULL_MESSAGE - 1] ^= !strcmp(mistake, "corrupt");
		send.send_flags = strcmp(mistake, "unsignalled") ? IBV_SEND_SIGNALED : 0;
		if (!strcmp(mistake, "empty-write"))
			ibv_post_send(server.qps[0], &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE}, &bad_send);
		for (int i = 0; i <= !strcmp(mistake, "send-twice"); i++)
			ibv_post_send(server.qps[0], &send, &bad_send);
		for (int i = 0; i < 1 + !strcmp(mistake, "repost-twice") - !strcmp(mistake, "no-repost"); i++)
			ibv_post_recv(server.qps[0], &receive, &bad_receive);
		null_control.read(&counters);
	}
	printf("%lu echoed; %s", counters.echoed, counters.fault);
}
