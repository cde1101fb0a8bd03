// The end of a connection, and of an id.
#include "cm.h"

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
