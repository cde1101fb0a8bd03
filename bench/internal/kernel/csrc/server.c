// An echo server with one thread, one epoll set and one CQ. It serves one turn
// of the benchmark, so it leaves its connections for the process's end to free.
#include <sys/epoll.h>

#include "echo.h"

enum { BACKLOG = 1024 };

// A UD QP has one client, whose first datagram says where it is.
static void learn_path(struct slot *slot, const struct ibv_wc *wc)
{
	struct conn *conn = slot->conn;
	struct ibv_grh *route = (struct ibv_grh *)(slot->bytes - header_size);

	conn->path = must(ibv_create_ah_from_wc(conn->id->qp->pd, (struct ibv_wc *)wc, route, conn->id->port_num));
	conn->remote_qp = wc->src_qp;
}

// A small message goes back inline. A large one goes back from the buffer it
// arrived in, which is reposted when the send completes.
static void echo(const struct ibv_wc *wc)
{
	struct slot *slot = (struct slot *)wc->wr_id;

	if (wc->status != IBV_WC_SUCCESS)
		return; // The client has left, or will report its missing echo.
	if (wc->opcode == IBV_WC_RECV) {
		uint32_t length = wc->byte_len - header_size;
		bool lends_buffer = length > INLINE_SIZE;

		if (datagrams && !slot->conn->path)
			learn_path(slot, wc);
		post_send(slot, length, lends_buffer);
		if (lends_buffer)
			return;
	}
	if (slot)
		post_receive(slot);
}

static void take_cm_event(struct rdma_event_channel *cm, struct queues *queues, uint32_t size)
{
	struct rdma_cm_event *event;

	require(!rdma_get_cm_event(cm, &event));
	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
		new_conn(queues, event->id, size, RECV_DEPTH);
		require(!rdma_accept(event->id, &(struct rdma_conn_param){.rnr_retry_count = MOST_RETRIES}));
	} else if (event->event == RDMA_CM_EVENT_DISCONNECTED) {
		rdma_disconnect(event->id);
	}
	rdma_ack_cm_event(event);
}

static void watch(int epoll, int fd)
{
	require(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN, .data.fd = fd}));
}

int run_server(char **args)
{
	uint32_t size = atoi(args[2]);
	struct rdma_event_channel *cm = must(rdma_create_event_channel());
	struct rdma_cm_id *listener;
	struct queues queues = {};

	require(!rdma_create_id(cm, &listener, NULL, datagrams ? RDMA_PS_UDP : RDMA_PS_TCP));
	require(!rdma_bind_addr(listener, parse_address(args[0], args[1])));
	if (!listener->verbs)
		die("%s is not the address of an RDMA device", args[0]);
	open_queues(&queues, listener->verbs);
	require(!rdma_listen(listener, BACKLOG));
	if (datagrams) {
		take_cm_event(cm, &queues, size);
		for (;;)
			empty_cq(queues.cq, echo);
	}
	int epoll = epoll_create1(0);
	require(epoll >= 0);
	watch(epoll, cm->fd);
	watch(epoll, queues.channel->fd);

	for (;;) {
		struct epoll_event ready[2];
		int n = epoll_wait(epoll, ready, 2, -1);

		require(n >= 0 || errno == EINTR);
		for (int i = 0; i < n; i++) {
			if (ready[i].data.fd == cm->fd)
				take_cm_event(cm, &queues, size);
			else
				take_completions(&queues, echo);
		}
	}
}
