// The handshake, from a request until the connection is established or rejected.
#include <unistd.h>

#include "cm.h"

// InfiniBand pads private data to these sizes.
enum { REQUEST_DATA = 56, ACCEPT_DATA = 196, REJECT_DATA = 148 };

static uint8_t lesser(uint8_t a, uint8_t b) { return a < b ? a : b; }

static void add_private_data(struct event *event, const void *data, uint8_t length, uint8_t padded)
{
	if (length)
		memcpy(event->data, data, length);
	event->cm.param.conn.private_data = event->data;
	event->cm.param.conn.private_data_len = is_iwarp() ? length : padded;
}

static void add_depths(struct event *event, uint8_t responder_resources, uint8_t initiator_depth)
{
	event->cm.param.conn.responder_resources = responder_resources;
	event->cm.param.conn.initiator_depth = initiator_depth;
}

static unsigned remote_access(struct id *id)
{
	if (!id->peer)
		return 0;
	if (!id->responder_resources)
		return IBV_ACCESS_REMOTE_WRITE;
	return IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
}

// fill_attributes completes attr for the move to attr->qp_state, and returns the mask. It follows
// core/cm.c: ib_cm_init_qp_attr, whose RNR timer is always 0.
static int fill_attributes(struct id *id, struct ibv_qp_attr *attr)
{
	attr->port_num = 1;
	if (id->cm.ps == RDMA_PS_UDP) {
		attr->qkey = RDMA_UDP_QKEY;
		return IBV_QP_STATE | IBV_QP_PORT | IBV_QP_QKEY;
	}
	attr->qp_access_flags = remote_access(id);
	attr->min_rnr_timer = 0;
	attr->path_mtu = id->mtu;
	attr->ah_attr.grh.traffic_class = id->tos;
	attr->timeout = id->ack_timeout ? id->ack_timeout : id->path_timeout;
	attr->retry_cnt = id->retries;
	attr->dest_qp_num = id->peer ? id->peer->qp_number : 0;
	attr->max_dest_rd_atomic = id->responder_resources;
	attr->max_rd_atomic = id->initiator_depth;
	switch (attr->qp_state) {
	case IBV_QPS_RTR:
		return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_MAX_DEST_RD_ATOMIC |
			IBV_QP_MIN_RNR_TIMER;
	case IBV_QPS_RTS:
		return IBV_QP_STATE | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT;
	default:
		return IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	}
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
	LOCKED;
	*mask = fill_attributes((struct id *)id, attr);
	return 0;
}

static int move_to_rts(struct id *id, struct qp_setup *qp)
{
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = {.qp_state = state};
		int mask = fill_attributes(id, &attr);
		int error = modify_qp(qp, &attr, mask);

		if (error)
			return error;
	}
	return 0;
}

// connect_qp joins the id's QP to the connection, and returns 0 or an errno. It moves the QP to RTS
// if the QP belongs to the id, as librdmacm does, or if the device is iWARP, as the kernel does.
// Otherwise the application has moved the QP already.
static int connect_qp(struct id *id)
{
	if (id->qp_number == OUTSIDE_QP)
		return 0;
	struct qp_setup *qp = qp_numbered(id->qp_number);
	if (!qp)
		return EINVAL;
	if (id->cm.qp || is_iwarp()) {
		int error = move_to_rts(id, qp);

		if (error)
			return error;
	}
	if (nic->connection_is_qp)
		qp->connection = id;
	if (!is_iwarp() && !qp->attr.min_rnr_timer)
		seen.slow_rnr_qps++;
	return 0;
}

static void take_parameters(struct id *id, const struct rdma_conn_param *param)
{
	id->qp_number = id->cm.qp ? id->cm.qp->qp_num : param->qp_num;
	id->responder_resources = lesser(param->responder_resources, nic->responder_resources);
	id->initiator_depth = lesser(param->initiator_depth, nic->initiator_depth);
}

// reject tells id that its peer has rejected it.
void reject(struct id *id, int reason, const void *data, uint8_t length)
{
	int status = reason;

	if (id->state == CLOSED)
		return;
	if (is_iwarp())
		status = reason == NOBODY_LISTENS ? -ECONNRESET : -nic->reject_errno;
	id->state = CLOSED;
	add_private_data(announce(id, RDMA_CM_EVENT_REJECTED, status), data, length, REJECT_DATA);
}

// wait_while_silent blocks a connect to faults.silent_port. It lets go of the lock meanwhile.
static void wait_while_silent(uint16_t port)
{
	if (port == faults.silent_port)
		seen.blocked_connects++;
	while (port == faults.silent_port) {
		unlock_device();
		usleep(1000);
		lock_device();
	}
}

// deliver_request makes the acceptor's id for a dialler, and announces it to the listener.
static void deliver_request(struct id *dialler, struct id *listener, const struct rdma_conn_param *param)
{
	struct id *acceptor = new_id(listener->cm.channel, listener->cm.context, listener->cm.ps);

	dialler->peer = acceptor;
	acceptor->peer = dialler;
	acceptor->state = REQUESTED;
	acceptor->responder_resources = dialler->initiator_depth;
	acceptor->initiator_depth = dialler->responder_resources;
	// In core/cm.c, cm_format_req adds the dialler's delay in acknowledging to the timeout, and
	// cm_format_paths_from_req takes the whole path from the request.
	acceptor->path_timeout = dialler->path_timeout > ACK_DELAY ? dialler->path_timeout : ACK_DELAY;
	acceptor->mtu = dialler->mtu;
	acceptor->tos = dialler->tos;
	acceptor->retries = dialler->retries;
	acceptor->peers_ece = dialler->own_ece;
	*local(acceptor) = *remote(dialler);
	*remote(acceptor) = *local(dialler);
	if (!faults.requests_lack_device)
		tie_to_device(acceptor);

	struct event *event = announce(acceptor, RDMA_CM_EVENT_CONNECT_REQUEST, 0);
	event->cm.listen_id = &listener->cm;
	event->cm.param.conn.qp_num = dialler->qp_number;
	event->cm.param.conn.retry_count = param->retry_count;
	event->cm.param.conn.rnr_retry_count = param->rnr_retry_count;
	add_private_data(event, param->private_data, param->private_data_len, REQUEST_DATA);
	add_depths(event, acceptor->responder_resources, acceptor->initiator_depth);
}

int rdma_connect(struct rdma_cm_id *cm, struct rdma_conn_param *param)
{
	LOCKED;
	struct id *id = (struct id *)cm;

	take_parameters(id, param);
	if (id->qp_number != OUTSIDE_QP)
		qp_numbered(id->qp_number)->dialled = true;
	id->state = CONNECTING;
	id->retries = param->retry_count;
	seen.requests++;
	wait_while_silent(ntohs(remote(id)->sin_port));

	const bool ipv4 = true;
	struct id *listener = listener_on(remote(id)->sin_port, ipv4);
	if (faults.stale_requests > 0) {
		faults.stale_requests--;
		reject(id, STALE, NULL, 0);
	} else if (!listener || listener->left_behind) {
		reject(id, NOBODY_LISTENS, NULL, 0);
	} else if (is_loopback(remote(id))) {
		// The kernel refuses loopback (core/cma.c: validate_ipv4_net_dev), and the CM then answers
		// as if the application had rejected the request.
		reject(id, BY_APPLICATION, NULL, 0);
	} else {
		deliver_request(id, listener, param);
	}
	return 0;
}

static struct event *announce_established(struct id *id)
{
	struct event *event = announce(id, RDMA_CM_EVENT_ESTABLISHED, 0);

	id->state = CONNECTED;
	if (is_iwarp() && nic->established_depths == DEPTHS_OWN)
		add_depths(event, id->responder_resources, id->initiator_depth);
	else if (nic->established_depths == DEPTHS_SWAPPED)
		add_depths(event, id->initiator_depth, id->responder_resources);
	return event;
}

// On iWARP an accept establishes both ends. Elsewhere the dialler gets a response, and establishes
// the connection in a third step.
int rdma_accept(struct rdma_cm_id *cm, struct rdma_conn_param *param)
{
	LOCKED;
	struct id *id = (struct id *)cm;
	struct id *dialler = id->peer;

	if (id->state != REQUESTED || dialler->state != CONNECTING)
		return result(is_iwarp() ? ECONNRESET : EINVAL);
	take_parameters(id, param);
	dialler->responder_resources = id->initiator_depth;
	dialler->initiator_depth = id->responder_resources;
	dialler->peers_ece = (struct ibv_ece){.vendor_id = id->peers_ece.vendor_id, .options = id->own_ece.options};
	int error = connect_qp(id);
	if (!error && is_iwarp())
		error = connect_qp(dialler);
	if (error)
		return result(error);

	struct event *answer;
	if (is_iwarp()) {
		announce_established(id);
		answer = announce_established(dialler);
	} else {
		id->state = ACCEPTED;
		answer = announce(dialler, RDMA_CM_EVENT_CONNECT_RESPONSE, 0);
		answer->cm.param.conn.qp_num = id->qp_number;
		add_depths(answer, dialler->responder_resources, dialler->initiator_depth);
	}
	add_private_data(answer, param->private_data, param->private_data_len, ACCEPT_DATA);
	return 0;
}

static int establish(struct id *id)
{
	if (id->state != CONNECTING)
		return result(EINVAL);
	int error = connect_qp(id);
	if (error)
		return result(error);
	id->state = CONNECTED;
	announce_established(id->peer);
	return 0;
}

int rdma_establish(struct rdma_cm_id *id)
{
	LOCKED;
	return id->qp ? result(EINVAL) : establish((struct id *)id);
}

int rdma_reject(struct rdma_cm_id *cm, const void *data, uint8_t length)
{
	LOCKED;
	struct id *id = (struct id *)cm;

	if (id->state != REQUESTED)
		return result(EINVAL);
	id->state = CLOSED;
	reject(id->peer, BY_APPLICATION, data, length);
	return 0;
}

int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	LOCKED;
	if (id->qp || !ece->vendor_id || ece->comp_mask)
		return result(EINVAL);
	((struct id *)id)->own_ece = *ece;
	return 0;
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	LOCKED;
	*ece = ((struct id *)id)->peers_ece;
	return result(id->qp ? EINVAL : 0);
}

// librdmacm acts on some events as they are fetched, if the id has a QP of its own.
int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **fetched)
{
	clear_descriptor(events_of(channel));
	LOCKED;
	struct event *event = pop_event(events_of(channel));

	if (!event)
		return -1;
	struct rdma_cm_event *cm = &event->cm;
	if (cm->event == RDMA_CM_EVENT_ADDR_RESOLVED && !cm->id->verbs)
		crash("ucma_process_addr_resolved followed the null device of an id whose GUID is 0");
	if (cm->event == RDMA_CM_EVENT_CONNECT_RESPONSE && cm->id->qp) {
		cm->status = establish((struct id *)cm->id);
		cm->event = cm->status ? RDMA_CM_EVENT_CONNECT_ERROR : RDMA_CM_EVENT_ESTABLISHED;
	}
	if (cm->event == RDMA_CM_EVENT_REJECTED && cm->id->qp)
		fail_qp(cm->id->qp);
	*fetched = cm;
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	free((char *)event - offsetof(struct event, cm));
	return 0;
}
