// The queues: posting to them, completing and flushing their requests, and polling.
#define _GNU_SOURCE
#include <pthread.h>
#include <sys/uio.h>
#include <unistd.h>

#include "nic.h"

struct completion {
	struct link link;
	struct ibv_wc wc;
	struct qp *qp;
	// frees is the number of the send, or 0 for a receive.
	uint64_t frees;
	struct deferred_copy copy;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct qp *qps;

void lock_device(void) { pthread_mutex_lock(&mutex); }
void unlock_device(void) { pthread_mutex_unlock(&mutex); }

struct ibv_cq *new_cq(int) { return zeroed(sizeof(struct cq)); }

struct ibv_srq *new_srq(const struct ibv_srq_attr *attr)
{
	struct srq *srq = zeroed(sizeof *srq);

	srq->depth = attr->max_wr;
	srq->sges = attr->max_sge;
	return &srq->verbs;
}

int set_srq_limit(struct ibv_srq *srq, uint32_t limit)
{
	((struct srq *)srq)->limit = limit;
	return 0;
}

struct ibv_qp *new_qp(struct ibv_pd *, const struct ibv_qp_init_attr *init, struct qp_setup *setup)
{
	struct qp *qp = zeroed(sizeof *qp);

	*qp = (struct qp){.setup = setup, .next = qps, .cap = init->cap, .signal_all = init->sq_sig_all};
	qps = qp;
	return &qp->verbs;
}

static void advance_all(void)
{
	for (struct qp *qp = qps; qp; qp = qp->next)
		advance(qp);
}

void qp_modified(void) { advance_all(); }

static bool is_signalled(const struct qp *qp, const struct ibv_send_wr *wr)
{
	return qp->signal_all || (wr->send_flags & IBV_SEND_SIGNALED);
}

void complete(struct qp *qp, struct request *request, struct ibv_wc wc, const struct deferred_copy *copy)
{
	bool is_send = request->number != 0;
	struct cq *cq = (struct cq *)(is_send ? qp->verbs.send_cq : qp->verbs.recv_cq);

	if (is_send && wc.status == IBV_WC_SUCCESS && !is_signalled(qp, &request->wr)) {
		free(request);
		return;
	}
	if (cq->completions.length == cq->verbs.cqe)
		crash("a CQ overran");
	wc.wr_id = request->wr.wr_id;
	wc.qp_num = qp->verbs.qp_num;

	struct completion *completion = zeroed(sizeof *completion);
	*completion = (struct completion){.wc = wc, .qp = qp, .frees = request->number};
	if (copy)
		completion->copy = *copy;
	push(&cq->completions, completion);
	if (cq->armed && cq->verbs.channel)
		raise_cq_event(&cq->verbs, &cq->event);
	cq->armed = false;
	free(request);
}

static void flush_queue(struct qp *qp, struct queue *requests)
{
	while (requests->first)
		complete(qp, pop(requests), (struct ibv_wc){.status = IBV_WC_WR_FLUSH_ERR}, NULL);
}

static void flush(struct qp *qp)
{
	flush_queue(qp, &qp->unacknowledged);
	flush_queue(qp, &qp->sends);
	flush_queue(qp, &qp->receives);
}

// leave_srq does what the driver does when a QP on an SRQ fails.
static void leave_srq(struct qp *qp)
{
	if (faults.loses_shared_receive) {
		free(pop(&srq_of(qp)->receives));
		if (nic->loses_second_receive)
			srq_of(qp)->to_lose++;
	}
	if (nic->crashes_flushing_srq_qp)
		((struct cq *)qp->verbs.recv_cq)->crashes_at_poll = true;
	if (!nic->no_last_wqe_event) {
		seen.last_wqe_events++;
		raise_async(IBV_EVENT_QP_LAST_WQE_REACHED, qp);
	}
}

void fail_qp(struct ibv_qp *verbs)
{
	struct qp *qp = (struct qp *)verbs;

	if (verbs->state == IBV_QPS_ERR)
		return;
	verbs->state = IBV_QPS_ERR;
	flush(qp);
	if (verbs->srq)
		leave_srq(qp);
	hang_up(qp->setup->connection);
}

static bool is_completion_of(const void *item, const void *qp)
{
	const struct completion *completion = item;

	return completion->qp == qp;
}

void remove_qp(struct ibv_qp *verbs)
{
	struct qp *qp = (struct qp *)verbs;
	struct qp **at = &qps;

	while (*at != qp)
		at = &(*at)->next;
	*at = qp->next;
	verbs->state = IBV_QPS_ERR;
	take(&((struct cq *)verbs->send_cq)->completions, is_completion_of, qp);
	take(&((struct cq *)verbs->recv_cq)->completions, is_completion_of, qp);
}

// new_request leaves room for inline_size bytes behind the SGEs.
static struct request *new_request(uint64_t id, const struct ibv_sge *sges, int count, size_t inline_size)
{
	struct request *request = zeroed(sizeof *request + count * sizeof *sges + inline_size);

	request->wr = (struct ibv_send_wr){.wr_id = id, .num_sge = count};
	if (count)
		memcpy(request->sges, sges, count * sizeof *sges);
	return request;
}

// copy_inline moves a send's bytes into the request, which then has one SGE that points to them.
static void copy_inline(struct request *send)
{
	uint8_t *bytes = (uint8_t *)&send->sges[send->wr.num_sge];
	uint32_t length = 0;

	for (int i = 0; i < send->wr.num_sge; i++) {
		if (send->sges[i].length)
			memcpy(bytes + length, (void *)send->sges[i].addr, send->sges[i].length);
		length += send->sges[i].length;
	}
	send->sges[0] = (struct ibv_sge){.addr = (uintptr_t)bytes, .length = length};
	send->wr.num_sge = 1;
	send->is_inline = true;
}

static bool is_read_or_write(enum ibv_wr_opcode opcode)
{
	return opcode == IBV_WR_RDMA_READ || opcode == IBV_WR_RDMA_WRITE;
}

static bool offers_opcode(enum ibv_wr_opcode opcode)
{
	if (is_read_or_write(opcode) || opcode == IBV_WR_SEND)
		return true;
	if (is_iwarp())
		return false;
	if (opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		return nic->has_atomics;
	return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static bool has_too_many_sges(const struct qp *qp, const struct ibv_send_wr *wr)
{
	if (wr->opcode == IBV_WR_RDMA_READ && wr->num_sge > nic->read_sges)
		return true;
	return wr->num_sge > (int)qp->cap.max_send_sge;
}

static bool refuses_late_post(const struct qp *qp)
{
	return qp->verbs.state == IBV_QPS_ERR && nic->refuses_posts_in_error;
}

// sges_read returns how many SGEs the driver reads. Some drivers read the first SGE even of an
// empty list.
static int sges_read(const struct ibv_send_wr *wr, bool is_inline)
{
	bool reads_first = nic->reads_first_sge && is_read_or_write(wr->opcode) && !is_inline;

	return (reads_first && !wr->num_sge && wr->sg_list) ? 1 : wr->num_sge;
}

static int queue_send(struct qp *qp, const struct ibv_send_wr *wr, bool honours_inline)
{
	bool is_inline = honours_inline && (wr->send_flags & IBV_SEND_INLINE);
	int count = sges_read(wr, is_inline);
	uint64_t length = length_of(wr->sg_list, count);

	if (qp->verbs.state < IBV_QPS_RTS || refuses_late_post(qp))
		return EINVAL;
	if (!offers_opcode(wr->opcode) || has_too_many_sges(qp, wr))
		return EINVAL;
	if (is_inline && length > qp->cap.max_inline_data)
		return EINVAL;
	if (qp->posted - qp->freed == qp->cap.max_send_wr)
		return ENOMEM;

	struct request *send = new_request(wr->wr_id, wr->sg_list, count, is_inline ? length : 0);
	send->wr = *wr;
	send->wr.num_sge = count;
	send->number = ++qp->posted;
	if (is_inline && count)
		copy_inline(send);
	if (length && !is_inline && !is_signalled(qp, wr))
		seen.unsignalled_buffers++;
	push(&qp->sends, send);
	return 0;
}

// is_merged reports whether cxgb4 would make one request of this whole chain.
static bool is_merged(const struct ibv_send_wr *write)
{
	enum { MERGED_SEND_SIZE = 16 };
	const struct ibv_send_wr *send = write->next;

	if (!send || send->next)
		return false;
	if (write->opcode != IBV_WR_RDMA_WRITE || !write->sg_list[0].length)
		return false;
	return send->opcode == IBV_WR_SEND && send->sg_list[0].length == MERGED_SEND_SIZE && send->num_sge == 1;
}

static int post_send(struct ibv_qp *verbs, struct ibv_send_wr *chain, struct ibv_send_wr **bad)
{
	LOCKED;
	struct qp *qp = (struct qp *)verbs;
	bool merged = nic->merges_write_and_send && is_merged(chain);
	int error = 0;

	for (struct ibv_send_wr *wr = chain; wr && !error; wr = wr->next) {
		bool next_is_empty = wr->next && !wr->next->num_sge;
		bool is_merged_write = merged && wr == chain;
		bool honours_inline = !nic->ignores_inline_flag && !is_merged_write;

		if (nic->empty_send_keeps_length && wr->num_sge && next_is_empty)
			crash("an empty request took the length of the one before it");
		error = queue_send(qp, wr, honours_inline);
		if (error)
			*bad = wr;
	}
	if (verbs->state == IBV_QPS_ERR)
		flush(qp);
	else
		advance(qp);
	return error;
}

static int queue_receives(struct queue *queue, int depth, int sges, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	for (; wr; wr = wr->next) {
		if (wr->num_sge > sges || queue->length == depth) {
			*bad = wr;
			return wr->num_sge > sges ? EINVAL : ENOMEM;
		}
		push(queue, new_request(wr->wr_id, wr->sg_list, wr->num_sge, 0));
	}
	return 0;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	LOCKED;
	struct qp *qp = (struct qp *)verbs;

	if (verbs->state == IBV_QPS_RESET || refuses_late_post(qp)) {
		*bad = wr;
		return EINVAL;
	}
	int error = queue_receives(&qp->receives, qp->cap.max_recv_wr, qp->cap.max_recv_sge, wr, bad);
	if (verbs->state == IBV_QPS_ERR)
		flush(qp);
	else if (peer_of(qp))
		advance(peer_of(qp));
	return error;
}

static int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	LOCKED;
	struct srq *srq = (struct srq *)verbs;
	int error = queue_receives(&srq->receives, srq->depth, srq->sges, wr, bad);

	while (srq->to_lose && srq->receives.first) {
		free(pop(&srq->receives));
		srq->to_lose--;
	}
	advance_all();
	return error;
}

// finish_copy has the kernel do the copy, so that a bad address is reported and raises no signal.
static void finish_copy(struct deferred_copy *copy)
{
	struct iovec from = {.iov_base = copy->bytes, .iov_len = copy->length};
	struct iovec to = {.iov_base = copy->to, .iov_len = copy->length};

	if (process_vm_writev(getpid(), &from, 1, &to, 1, 0) != (ssize_t)copy->length)
		crash("a poll copied a small message to memory that is not mapped");
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *into)
{
	LOCKED;
	struct cq *cq = (struct cq *)verbs;
	int n = 0;

	if (cq->crashes_at_poll)
		crash("flushing a QP on an SRQ followed its null receive queue");
	while (n < most && cq->completions.first) {
		struct completion *completion = pop(&cq->completions);

		into[n++] = completion->wc;
		if (completion->copy.length)
			finish_copy(&completion->copy);
		if (completion->frees)
			completion->qp->freed = completion->frees;
		free(completion);
	}
	return n;
}

static int req_notify_cq(struct ibv_cq *cq, int)
{
	LOCKED;
	((struct cq *)cq)->armed = true;
	return 0;
}

const struct ibv_context_ops datapath = {
	.poll_cq = poll_cq,
	.req_notify_cq = req_notify_cq,
	.post_srq_recv = post_srq_recv,
	.post_send = post_send,
	.post_recv = post_recv,
};
