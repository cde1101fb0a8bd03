// Carrying out requests: SENDs, WRITEs, READs and atomics.
#include "nic.h"

static const struct {
	enum ibv_wc_opcode completion;
	bool takes_receive, fetches;
} operations[] = {
	[IBV_WR_RDMA_WRITE] = {.completion = IBV_WC_RDMA_WRITE},
	[IBV_WR_RDMA_WRITE_WITH_IMM] = {.completion = IBV_WC_RDMA_WRITE, .takes_receive = true},
	[IBV_WR_SEND] = {.completion = IBV_WC_SEND, .takes_receive = true},
	[IBV_WR_SEND_WITH_IMM] = {.completion = IBV_WC_SEND, .takes_receive = true},
	[IBV_WR_RDMA_READ] = {.completion = IBV_WC_RDMA_READ, .fetches = true},
	[IBV_WR_ATOMIC_CMP_AND_SWP] = {.completion = IBV_WC_COMP_SWAP, .fetches = true},
	[IBV_WR_ATOMIC_FETCH_AND_ADD] = {.completion = IBV_WC_FETCH_ADD, .fetches = true},
};

static uint64_t packet_size(enum ibv_mtu mtu) { return 128u << mtu; }

// defer_copy reports whether the bytes for a request travel in its completion, and if so fills in
// copy.
static bool defer_copy(struct deferred_copy *copy, const struct request *into, const uint8_t *bytes, uint64_t length)
{
	if (!nic->poll_writes_buffers || !length || length > IN_COMPLETION)
		return false;
	if (!into->wr.num_sge || length > into->sges[0].length)
		return false;
	*copy = (struct deferred_copy){.to = (uint8_t *)into->sges[0].addr, .length = length};
	memcpy(copy->bytes, bytes, length);
	return true;
}

// gather returns a copy of a send's bytes for the caller to free, or null if a key does not grant
// them.
static uint8_t *gather(struct ibv_pd *pd, const struct request *send, uint64_t length)
{
	// The extra byte gives an empty send an address too.
	uint8_t *bytes = zeroed(length + 1);
	uint8_t *at = bytes;

	for (int i = 0; i < send->wr.num_sge; i++) {
		const struct ibv_sge *sge = &send->sges[i];

		if (!sge->length)
			continue;
		uint8_t *from = send->is_inline ? (uint8_t *)sge->addr : reach(pd, sge->lkey, sge->addr, sge->length, 0);
		if (!from) {
			free(bytes);
			return NULL;
		}
		memcpy(at, from, sge->length);
		at += sge->length;
	}
	return bytes;
}

static enum ibv_wc_status scatter(struct ibv_pd *pd, const struct request *into, const uint8_t *bytes,
	uint64_t length, unsigned access)
{
	for (int i = 0; i < into->wr.num_sge && length; i++) {
		const struct ibv_sge *sge = &into->sges[i];

		if (!sge->length)
			continue;
		uint8_t *to = reach(pd, sge->lkey, sge->addr, sge->length, access);
		if (!to)
			return IBV_WC_LOC_PROT_ERR;
		uint64_t part = sge->length < length ? sge->length : length;
		memmove(to, bytes, part);
		bytes += part;
		length -= part;
	}
	return length ? IBV_WC_LOC_LEN_ERR : IBV_WC_SUCCESS;
}

static struct queue *receives_of(struct qp *qp) { return srq_of(qp) ? &srq_of(qp)->receives : &qp->receives; }

// deliver completes the peer's next receive, and returns the sender's status. bytes is null for a
// WRITE with immediate data, whose bytes are already in place.
static enum ibv_wc_status deliver(struct qp *peer, const struct ibv_send_wr *wr, const uint8_t *bytes, uint64_t length)
{
	struct request *receive = pop(receives_of(peer));
	struct srq *srq = srq_of(peer);

	if (!receive)
		return IBV_WC_REM_OP_ERR;
	if (srq && srq->receives.length < srq->limit) {
		srq->limit = 0;
		raise_async(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
	}
	struct ibv_wc wc = {
		.opcode = bytes ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
		.byte_len = length,
		.imm_data = wr->imm_data,
		.wc_flags = wr->opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM,
	};
	struct deferred_copy copy = {};
	if (bytes && !defer_copy(&copy, receive, bytes, length))
		wc.status = scatter(peer->verbs.pd, receive, bytes, length, IBV_ACCESS_LOCAL_WRITE);
	complete(peer, receive, wc, &copy);
	return wc.status ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_SUCCESS;
}

static enum ibv_wc_status write_to(struct qp *peer, const struct ibv_send_wr *wr, const uint8_t *bytes, uint64_t length)
{
	if (length) {
		uint8_t *to = reach(peer->verbs.pd, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, length, IBV_ACCESS_REMOTE_WRITE);

		if (!to)
			return IBV_WC_REM_ACCESS_ERR;
		memcpy(to, bytes, length);
	}
	return wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM ? deliver(peer, wr, NULL, length) : IBV_WC_SUCCESS;
}

// transmit carries out a SEND or a WRITE.
static enum ibv_wc_status transmit(struct qp *qp, const struct request *send, uint64_t length)
{
	uint8_t *bytes = gather(qp->verbs.pd, send, length);
	enum ibv_wc_status status;

	if (!bytes)
		return IBV_WC_LOC_PROT_ERR;
	if (operations[send->wr.opcode].completion == IBV_WC_SEND)
		status = deliver(peer_of(qp), &send->wr, bytes, length);
	else
		status = write_to(peer_of(qp), &send->wr, bytes, length);
	free(bytes);
	return status;
}

// place_answer places the bytes that a READ or an atomic has fetched. mlx5 puts them in the
// completion only on a QP that signals every send (hw/mlx5/qp.c: configure_requester_scat_cqe).
static enum ibv_wc_status place_answer(struct qp *qp, const struct request *send, const uint8_t *bytes,
	uint64_t length, struct deferred_copy *copy)
{
	unsigned access = nic->read_needs_remote_write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_LOCAL_WRITE;

	if (qp->signal_all && defer_copy(copy, send, bytes, length))
		return IBV_WC_SUCCESS;
	return scatter(qp->verbs.pd, send, bytes, length, access);
}

// loses_packet reports whether a request succeeds with only its first packet. In sw/rxe/rxe_comp.c,
// check_ack can take the error path while the status still says success.
static bool loses_packet(int opcode, uint64_t length)
{
	return faults.read_loses_packet && opcode == IBV_WR_RDMA_READ && length > packet_size(nic->port_mtu);
}

static enum ibv_wc_status fetch_bytes(struct qp *qp, const struct request *send, uint64_t length,
	struct deferred_copy *copy)
{
	const struct ibv_send_wr *wr = &send->wr;
	struct ibv_pd *pd = peer_of(qp)->verbs.pd;

	// siw answers an empty READ wrongly whenever it has had to queue the request.
	if (!length)
		return nic->misanswers_empty_read ? IBV_WC_BAD_RESP_ERR : IBV_WC_SUCCESS;
	seen.last_sink_key = send->sges[0].lkey;
	seen.last_sink_address = send->sges[0].addr;
	uint8_t *source = reach(pd, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, length, IBV_ACCESS_REMOTE_READ);
	if (!source)
		return IBV_WC_REM_ACCESS_ERR;
	if (loses_packet(wr->opcode, length))
		length = packet_size(nic->port_mtu);
	return place_answer(qp, send, source, length, copy);
}

static enum ibv_wc_status fetch_atomically(struct qp *qp, const struct request *send, struct deferred_copy *copy)
{
	const struct ibv_send_wr *wr = &send->wr;
	uint64_t *word = (uint64_t *)reach(peer_of(qp)->verbs.pd, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr,
		sizeof *word, IBV_ACCESS_REMOTE_ATOMIC);

	if (!word)
		return IBV_WC_REM_ACCESS_ERR;
	uint64_t old = *word;
	if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		*word += wr->wr.atomic.compare_add;
	else if (old == wr->wr.atomic.compare_add)
		*word = wr->wr.atomic.swap;
	return place_answer(qp, send, (uint8_t *)&old, sizeof old, copy);
}

// check_path fails a request whose packets are too large for the port, or of a size that the peer
// does not expect.
static enum ibv_wc_status check_path(const struct qp *qp, uint64_t length)
{
	uint64_t port = packet_size(nic->port_mtu);
	uint64_t own = packet_size(qp->setup->attr.path_mtu);
	uint64_t peers = packet_size(peer_of(qp)->setup->attr.path_mtu);

	if (own > port && length > port)
		return IBV_WC_RETRY_EXC_ERR;
	if (own != peers && (length > own || length > peers))
		return IBV_WC_REM_INV_REQ_ERR;
	return IBV_WC_SUCCESS;
}

static enum ibv_wc_status carry_out(struct qp *qp, const struct request *send, uint64_t length,
	struct deferred_copy *copy)
{
	if (faults.sends_meet_reset)
		return IBV_WC_LOC_QP_OP_ERR;
	enum ibv_wc_status status = check_path(qp, length);
	if (status)
		return status;
	if (!operations[send->wr.opcode].fetches)
		return transmit(qp, send, length);
	if (!qp->setup->attr.max_rd_atomic || !peer_of(qp)->setup->attr.max_dest_rd_atomic)
		return IBV_WC_REM_INV_REQ_ERR;
	if (send->wr.opcode == IBV_WR_RDMA_READ)
		return fetch_bytes(qp, send, length, copy);
	return fetch_atomically(qp, send, copy);
}

// must_wait reports whether a send cannot go yet. A NIC would retry for seconds towards a peer that
// is not ready or has failed, so such a send waits here. iWARP does not wait for a receive.
static bool must_wait(struct qp *qp, const struct request *send)
{
	struct qp *peer = peer_of(qp);

	if (!peer || (peer->verbs.state != IBV_QPS_RTR && peer->verbs.state != IBV_QPS_RTS))
		return true;
	if (operations[send->wr.opcode].takes_receive && !receives_of(peer)->first && !is_iwarp())
		return true;
	return faults.first_frame_stalls && qp->setup->dialled && qp->posted == 1;
}

// The faults sends_meet_reset and answers_meet_reset are reported as in sw/siw/siw_qp_tx.c:
// siw_qp_sq_process.
void advance(struct qp *qp)
{
	while (qp->sends.first) {
		struct request *send = (struct request *)qp->sends.first;
		int opcode = send->wr.opcode;
		uint64_t length = length_of(send->sges, send->wr.num_sge);

		if (must_wait(qp, send))
			return;
		if (faults.answers_meet_reset && opcode == IBV_WR_RDMA_READ) {
			raise_async(IBV_EVENT_QP_REQ_ERR, peer_of(qp));
			return;
		}
		struct deferred_copy copy = {};
		enum ibv_wc_status status = carry_out(qp, send, length, &copy);
		pop(&qp->sends);
		if (status == IBV_WC_SUCCESS && opcode == IBV_WR_SEND && faults.loses_acknowledgements) {
			push(&qp->unacknowledged, send);
			continue;
		}
		while (qp->unacknowledged.first)
			complete(qp, pop(&qp->unacknowledged), (struct ibv_wc){.opcode = IBV_WC_SEND}, NULL);
		struct ibv_wc wc = {.status = status, .opcode = operations[opcode].completion, .byte_len = length};
		complete(qp, send, wc, &copy);

		if (faults.sends_meet_reset)
			raise_async(IBV_EVENT_QP_FATAL, qp);
		if (status || loses_packet(opcode, length))
			fail_qp(&qp->verbs);
		if (status && status != IBV_WC_LOC_PROT_ERR)
			fail_qp(&peer_of(qp)->verbs);
	}
}
