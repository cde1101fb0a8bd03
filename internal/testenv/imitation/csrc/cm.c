// librdmacm and the kernel's connection managers. Both ends of every connection are ids in this
// process.
#include <arpa/inet.h>
#include <unistd.h>

#include "imitation.h"

// InfiniBand pads private data to these sizes.
enum { REQUEST_DATA = 56, ACCEPT_DATA = 196, REJECT_DATA = 148 };
// These are InfiniBand's reasons for a rejection.
enum { NOBODY_LISTENS = 8, STALE = 10, BY_APPLICATION = 28 };
// These times are exponents, as in ibv_qp_attr.timeout.
enum { ACK_DELAY = 15, DEFAULT_PATH_TIMEOUT = 17 };

struct id {
	struct rdma_cm_id cm;
	struct id *next, *next_listener, *peer;
	enum { IDLE, LISTENING, CONNECTING, REQUESTED, ACCEPTED, CONNECTED, CLOSING, CLOSED } state;
	// These are the id's QP and its read depths, as far as the handshake has settled them.
	uint32_t qp_number;
	uint8_t responder_resources, initiator_depth;
	// These describe the path. A request carries them to the acceptor.
	enum ibv_mtu mtu;
	uint8_t tos, path_timeout, retries;
	// ack_timeout is the option that was set on this id, or 0.
	uint8_t ack_timeout;
	struct ibv_ece own_ece, peers_ece;
	bool ipv6_only, told_of_disconnect, destroyed;
	// left_behind is set once the id's address has moved to another device.
	bool left_behind;
};

struct event {
	struct link link;
	struct rdma_cm_event cm;
	uint8_t data[UINT8_MAX];
};

struct channel {
	struct rdma_event_channel cm;
	struct event_queue events;
};

// ids lists every id that was ever made, and listeners every one that has ever listened.
static struct id *ids, *listeners;

// result turns 0 or an errno into what a call of librdmacm returns.
static int result(int error)
{
	errno = error;
	return error ? -1 : 0;
}

static uint8_t lesser(uint8_t a, uint8_t b) { return a < b ? a : b; }

// Channels and their events.

static struct event_queue *events_of(struct rdma_event_channel *channel)
{
	return &((struct channel *)channel)->events;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct channel *channel = zeroed(sizeof *channel);

	channel->cm.fd = open_events(&channel->events);
	return channel->cm.fd < 0 ? NULL : &channel->cm;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel) { close(channel->fd); }

// announce queues an event. The caller may add to it for as long as it holds the lock.
static struct event *announce(struct id *id, enum rdma_cm_event_type type, int status)
{
	struct event *event = zeroed(sizeof *event);

	event->cm = (struct rdma_cm_event){.id = &id->cm, .event = type, .status = status};
	push_event(events_of(id->cm.channel), event);
	return event;
}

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

// is_for holds for an id's own events, and for the requests to a listener.
static bool is_for(const void *item, const void *id)
{
	const struct event *event = item;

	return event->cm.id == id || event->cm.listen_id == id;
}

static struct queue take_unfetched(struct id *id) { return take(&events_of(id->cm.channel)->queue, is_for, id); }

// Ids and their addresses.

static struct id *new_id(struct rdma_event_channel *channel, void *id_context, enum rdma_port_space space)
{
	struct id *id = zeroed(sizeof *id);

	id->cm = (struct rdma_cm_id){.channel = channel, .context = id_context, .ps = space};
	id->next = ids;
	ids = id;
	return id;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *id_context,
	enum rdma_port_space space)
{
	LOCKED;
	if (space != RDMA_PS_TCP && !nic->has_datagrams)
		return result(EOPNOTSUPP);
	*id = &new_id(channel, id_context, space)->cm;
	return 0;
}

int rdma_migrate_id(struct rdma_cm_id *cm, struct rdma_event_channel *channel)
{
	LOCKED;
	struct queue unfetched = take_unfetched((struct id *)cm);

	cm->channel = channel;
	while (unfetched.first)
		push_event(events_of(channel), pop(&unfetched));
	return 0;
}

int rdma_set_option(struct rdma_cm_id *cm, int, int option, void *value, size_t)
{
	LOCKED;
	struct id *id = (struct id *)cm;

	if (option == RDMA_OPTION_ID_AFONLY)
		id->ipv6_only = *(int *)value;
	if (option == RDMA_OPTION_ID_TOS)
		id->tos = *(uint8_t *)value;
	if (option == RDMA_OPTION_ID_ACK_TIMEOUT)
		id->ack_timeout = *(uint8_t *)value;
	return 0;
}

static struct sockaddr_in *local(struct id *id) { return &id->cm.route.addr.src_sin; }
static struct sockaddr_in *remote(struct id *id) { return &id->cm.route.addr.dst_sin; }
static bool is_ours(const struct sockaddr_in *address) { return address->sin_addr.s_addr == htonl(HOST_IP); }

static bool is_loopback(const struct sockaddr_in *address)
{
	return ntohl(address->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

static bool takes_ipv4(struct id *id) { return local(id)->sin_family == AF_INET || (!id->ipv6_only && !is_iwarp()); }

// tie_to_device gives the id the device. librdmacm finds a device by its GUID, so the id gets none
// if the GUID is 0.
static void tie_to_device(struct id *id)
{
	id->cm.verbs = has_zero_guid() ? NULL : &context;
	id->cm.port_num = 1;
}

// free_port returns an ephemeral port, in network order.
static uint16_t free_port(void)
{
	enum { FIRST_PORT = 32768, PORTS = 32768 };
	static unsigned given;

	return htons(FIRST_PORT + given++ % PORTS);
}

// listener_on returns the listener on the port, or null. If ipv4 is set it looks for a listener
// that takes IPv4, and otherwise for one that takes only IPv6.
static struct id *listener_on(uint16_t port, bool ipv4)
{
	for (struct id *id = listeners; id; id = id->next_listener)
		if (id->state == LISTENING && local(id)->sin_port == port && takes_ipv4(id) == ipv4)
			return id;
	return NULL;
}

// The only IPv6 address that can be bound is the wildcard.
int rdma_bind_addr(struct rdma_cm_id *cm, struct sockaddr *address)
{
	LOCKED;
	struct id *id = (struct id *)cm;
	// The address is tried on a copy, so that a failure leaves the id unbound.
	struct id bound = *id;
	bool on_device = false;

	if (address->sa_family == AF_INET6) {
		bound.cm.route.addr.src_sin6 = *(struct sockaddr_in6 *)address;
		if (!IN6_IS_ADDR_UNSPECIFIED(&bound.cm.route.addr.src_sin6.sin6_addr))
			return result(EADDRNOTAVAIL);
	} else {
		*local(&bound) = *(struct sockaddr_in *)address;
		on_device = local(&bound)->sin_addr.s_addr != INADDR_ANY && !is_loopback(local(&bound));
		if (on_device && (!is_ours(local(&bound)) || faults.address_gone))
			return result(EADDRNOTAVAIL);
	}
	if (listener_on(local(&bound)->sin_port, takes_ipv4(&bound)))
		return result(EADDRINUSE);
	if (!local(&bound)->sin_port)
		local(&bound)->sin_port = free_port();
	cm->route = bound.cm.route;
	if (on_device)
		tie_to_device(id);
	return 0;
}

int rdma_listen(struct rdma_cm_id *cm, int)
{
	LOCKED;
	struct id *id = (struct id *)cm;

	if (id->state != LISTENING) {
		id->state = LISTENING;
		id->next_listener = listeners;
		listeners = id;
	}
	return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *cm, struct sockaddr *, struct sockaddr *destination, int)
{
	LOCKED;
	struct id *id = (struct id *)cm;
	struct sockaddr_in *to = (struct sockaddr_in *)destination;

	if (destination->sa_family != AF_INET)
		return result(ENETUNREACH);
	bool resolves = is_ours(to) || (is_loopback(to) && nic->link_layer == IBV_LINK_LAYER_INFINIBAND);
	if (!resolves) {
		announce(id, RDMA_CM_EVENT_ADDR_ERROR, -ENODEV);
		return 0;
	}
	*remote(id) = *to;
	*local(id) = *to;
	local(id)->sin_port = free_port();
	tie_to_device(id);
	announce(id, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
	return 0;
}

// This follows core/cma.c: cma_resolve_iboe_route.
int rdma_resolve_route(struct rdma_cm_id *cm, int)
{
	LOCKED;
	struct id *id = (struct id *)cm;

	id->mtu = faults.jumbo_dialler ? IBV_MTU_4096 : nic->port_mtu;
	id->path_timeout = DEFAULT_PATH_TIMEOUT;
	if (id->ack_timeout && nic->link_layer == IBV_LINK_LAYER_ETHERNET)
		id->path_timeout = id->ack_timeout;
	announce(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
	return 0;
}

void fail_over(void)
{
	LOCKED;
	for (struct id *id = ids; id; id = id->next) {
		if (id->destroyed || !id->cm.verbs || id->left_behind)
			continue;
		if (id->state != REQUESTED)
			announce(id, RDMA_CM_EVENT_ADDR_CHANGE, 0);
		id->left_behind = true;
	}
}

// The handshake.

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
static void reject(struct id *id, int reason, const void *data, uint8_t length)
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

// The end of a connection.

static void tell_of_disconnect(struct id *id)
{
	if (!id->told_of_disconnect && !faults.late_disconnects)
		announce(id, RDMA_CM_EVENT_DISCONNECTED, 0);
	id->told_of_disconnect = true;
}

static void flush_with_connection(struct id *id)
{
	struct qp_setup *qp = qp_numbered(id->qp_number);

	if (qp && nic->connection_is_qp)
		fail_qp(qp->verbs);
}

// On iWARP both QPs are flushed, and both ends are told. On InfiniBand the peer is told first, and
// this end only once the peer has hung up too.
void hang_up(struct id *id)
{
	if (!id || id->state != CONNECTED)
		return;
	id->state = CLOSING;
	flush_with_connection(id->peer);
	tell_of_disconnect(id->peer);
	flush_with_connection(id);
	if (is_iwarp() || id->peer->state != CONNECTED)
		tell_of_disconnect(id);
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	LOCKED;
	if (id->qp)
		fail_qp(id->qp);
	hang_up((struct id *)id);
	return 0;
}

// peer_awaits_handshake reports whether the id's peer is waiting for this id's next step in the
// handshake.
static bool peer_awaits_handshake(struct id *id)
{
	if (id->state == CONNECTING)
		return id->peer && id->peer->state == ACCEPTED;
	return id->state == REQUESTED || id->state == ACCEPTED;
}

static void destroy(struct id *id)
{
	hang_up(id);
	if (peer_awaits_handshake(id))
		reject(id->peer, BY_APPLICATION, NULL, 0);
	id->state = CLOSED;
	// This keeps a later hang-up from giving the destroyed id an event.
	id->told_of_disconnect = true;
	id->destroyed = true;

	// A listener takes with it the requests that nobody has fetched.
	struct queue unfetched = take_unfetched(id);
	while (unfetched.first) {
		struct event *event = pop(&unfetched);

		if (event->cm.listen_id == &id->cm)
			destroy((struct id *)event->cm.id);
	}
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	LOCKED;
	destroy((struct id *)id);
	return 0;
}

int rdma_notify(struct rdma_cm_id *, enum ibv_event_type) { return 0; }
int rdma_join_multicast_ex(struct rdma_cm_id *, struct rdma_cm_join_mc_attr_ex *, void *) { return result(EOPNOTSUPP); }
int rdma_leave_multicast(struct rdma_cm_id *, struct sockaddr *) { return result(EADDRNOTAVAIL); }
