// Ids, with their options, addresses and routes.
#include "cm.h"

// ids lists every id that was ever made, and listeners every one that has ever listened.
static struct id *ids, *listeners;

struct id *new_id(struct rdma_event_channel *channel, void *id_context, enum rdma_port_space space)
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

static bool is_ours(const struct sockaddr_in *address) { return address->sin_addr.s_addr == htonl(HOST_IP); }

static bool takes_ipv4(struct id *id) { return local(id)->sin_family == AF_INET || (!id->ipv6_only && !is_iwarp()); }

// tie_to_device gives the id the device. librdmacm finds a device by its GUID, so the id gets none
// if the GUID is 0.
void tie_to_device(struct id *id)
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
struct id *listener_on(uint16_t port, bool ipv4)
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

int rdma_notify(struct rdma_cm_id *, enum ibv_event_type) { return 0; }
int rdma_join_multicast_ex(struct rdma_cm_id *, struct rdma_cm_join_mc_attr_ex *, void *) { return result(EOPNOTSUPP); }
int rdma_leave_multicast(struct rdma_cm_id *, struct sockaddr *) { return result(EADDRNOTAVAIL); }
