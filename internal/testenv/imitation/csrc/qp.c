// QPs: their limits, states and attributes.
#include <signal.h>

#include "imitation.h"

enum { FIRST_QP = 1, MAX_INLINE = 1024, ECE_VENDOR = 0x15b3 };

// QPs are numbered in the order of their creation, and no number is used twice.
static struct qp_setup setups[MAX_QPS];
static uint32_t qp_count;

static struct qp_setup *setup_of(struct ibv_qp *qp) { return &setups[qp->qp_num - FIRST_QP]; }

struct qp_setup *qp_numbered(uint32_t number)
{
	uint32_t index = number - FIRST_QP;

	return index < qp_count && setups[index].verbs ? &setups[index] : NULL;
}

// count_if_unshielded notes a call that Go's preemption signal could interrupt.
static void count_if_unshielded(void)
{
	sigset_t blocked;

	pthread_sigmask(SIG_BLOCK, NULL, &blocked);
	if (!sigismember(&blocked, SIGURG))
		seen.unshielded_calls++;
}

static bool offers_type(enum ibv_qp_type type)
{
	if (!nic->grant_inline)
		return false;
	return type == IBV_QPT_RC || (type == IBV_QPT_UD && nic->has_datagrams);
}

static bool within_limits(const struct ibv_qp_cap *cap)
{
	return (int)cap->max_send_wr <= nic->depth && (int)cap->max_recv_wr <= nic->depth &&
		(int)cap->max_send_sge <= nic->sges && (int)cap->max_recv_sge <= nic->sges;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	LOCKED;
	if (!offers_type(init->qp_type))
		return refuse(EOPNOTSUPP);
	int granted = nic->grant_inline(&init->cap);
	if (granted < 0 || granted > MAX_INLINE || !within_limits(&init->cap))
		return refuse(EINVAL);
	if (faults.most_qps && seen.open_qps >= faults.most_qps)
		return refuse(EINVAL);
	size_t ring = nic->qp_ring ? whole_pages(nic->qp_ring(&init->cap)) : 0;
	if (qp_count == MAX_QPS || !pin(ring))
		return refuse(ENOMEM);
	seen.made_qps++;
	seen.open_qps++;
	seen.reset_qps++;
	count_if_unshielded();
	init->cap.max_inline_data = granted;

	struct qp_setup *setup = &setups[qp_count];
	struct ibv_qp *qp = new_qp(pd, init, setup);
	*qp = (struct ibv_qp){
		.context = pd->context,
		.qp_context = init->qp_context,
		.pd = pd,
		.send_cq = init->send_cq,
		.recv_cq = init->recv_cq,
		.srq = init->srq,
		.qp_num = FIRST_QP + qp_count,
		.qp_type = init->qp_type,
	};
	*setup = (struct qp_setup){.verbs = qp, .pinned = ring, .ece = nic->ece_options};
	if (init->qp_type == IBV_QPT_UD)
		setup->attr.path_mtu = nic->port_mtu;
	qp_count++;
	return qp;
}

static bool is_valid_transition(enum ibv_qp_state from, enum ibv_qp_state to)
{
	if (to == from)
		return to == IBV_QPS_INIT || to == IBV_QPS_RTS;
	return to == from + 1 && to <= IBV_QPS_RTS;
}

static void store_attributes(struct ibv_qp_attr *own, const struct ibv_qp_attr *attr, int mask)
{
	if (mask & IBV_QP_PORT)
		own->port_num = attr->port_num;
	if (mask & IBV_QP_QKEY)
		own->qkey = attr->qkey;
	if (mask & IBV_QP_ACCESS_FLAGS)
		own->qp_access_flags = attr->qp_access_flags;
	if (mask & IBV_QP_AV)
		own->ah_attr = attr->ah_attr;
	if (mask & IBV_QP_PATH_MTU)
		own->path_mtu = attr->path_mtu;
	if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
		own->max_rd_atomic = attr->max_rd_atomic;
	if (mask & IBV_QP_MAX_DEST_RD_ATOMIC)
		own->max_dest_rd_atomic = attr->max_dest_rd_atomic;
	if (mask & IBV_QP_TIMEOUT)
		own->timeout = attr->timeout;
	if (mask & IBV_QP_RETRY_CNT)
		own->retry_cnt = attr->retry_cnt;
	if (mask & IBV_QP_MIN_RNR_TIMER)
		own->min_rnr_timer = attr->min_rnr_timer;
}

static bool accepts_attributes(const struct ibv_qp_attr *attr, int mask)
{
	if ((mask & IBV_QP_MAX_QP_RD_ATOMIC) && attr->max_rd_atomic > nic->initiator_depth)
		return false;
	if ((mask & IBV_QP_MAX_DEST_RD_ATOMIC) && attr->max_dest_rd_atomic > nic->responder_resources)
		return false;
	if ((mask & IBV_QP_PATH_MTU) && attr->path_mtu > nic->port_mtu)
		return !nic->refuses_large_mtu;
	return true;
}

static void apply_ece(struct qp_setup *qp)
{
	qp->ece = qp->next_ece & nic->ece_options;
	qp->next_ece = 0;
	if (qp->ece == nic->ece_options)
		seen.ece_qps++;
}

int modify_qp(struct qp_setup *qp, const struct ibv_qp_attr *attr, int mask)
{
	enum ibv_qp_state from = qp->verbs->state;
	enum ibv_qp_state to = (mask & IBV_QP_STATE) ? attr->qp_state : from;

	if (from == IBV_QPS_RESET && (to == IBV_QPS_INIT || to == IBV_QPS_ERR))
		seen.reset_qps--;
	if (to == IBV_QPS_ERR) {
		fail_qp(qp->verbs);
		return 0;
	}
	if (!is_valid_transition(from, to) || !accepts_attributes(attr, mask))
		return EINVAL;
	store_attributes(&qp->attr, attr, mask);
	if (qp->next_ece && from < IBV_QPS_RTR)
		apply_ece(qp);
	if (mask & IBV_QP_DEST_QPN) {
		struct qp_setup *peer = qp_numbered(attr->dest_qp_num);

		qp->peer = peer ? peer->verbs : NULL;
	}
	qp->verbs->state = to;
	qp_modified();
	return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	LOCKED;
	seen.qp_changes++;
	count_if_unshielded();
	return modify_qp(setup_of(qp), attr, mask);
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int, struct ibv_qp_init_attr *)
{
	LOCKED;
	*attr = setup_of(qp)->attr;
	attr->qp_state = qp->state;
	return 0;
}

// ibv_query_ece and ibv_set_ece follow mlx5/verbs.c.
int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	LOCKED;
	if (!nic->ece_options)
		return EOPNOTSUPP;
	*ece = (struct ibv_ece){.vendor_id = ECE_VENDOR, .options = setup_of(qp)->ece};
	return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	LOCKED;
	if (ece->vendor_id != ECE_VENDOR || ece->comp_mask)
		return EINVAL;
	setup_of(qp)->next_ece = ece->options;
	setup_of(qp)->ece = 0;
	return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	LOCKED;
	struct qp_setup *setup = setup_of(qp);

	// The real driver aborts only if another thread polls at that moment (mlx5/mlx5.h:
	// mlx5_spin_lock).
	if (single_threaded && qp->recv_cq->channel)
		crash("multithreading violation: a QP was destroyed while its CQ had no lock");
	seen.open_qps--;
	if (qp->state == IBV_QPS_RESET)
		seen.reset_qps--;
	seen.pinned -= setup->pinned;
	setup->verbs = NULL;
	remove_qp(qp);
	hang_up(setup->connection);
	forget_async(qp);
	return 0;
}

int ibv_attach_mcast(struct ibv_qp *, const union ibv_gid *, uint16_t) { return EOPNOTSUPP; }
int ibv_detach_mcast(struct ibv_qp *, const union ibv_gid *, uint16_t) { return EOPNOTSUPP; }
