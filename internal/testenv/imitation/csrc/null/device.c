// The null device's limits and objects, and its account of the run.
#include <arpa/inet.h>
#include <stdarg.h>
#include <stdio.h>

#include "null.h"

enum { MAX_DEPTH = 32768, MAX_INLINE = 256 };

struct device device;

static int grant_inline(const struct ibv_qp_cap *cap)
{
	return cap->max_inline_data <= MAX_INLINE ? (int)cap->max_inline_data : -1;
}

const struct personality *choose_personality(void)
{
	static const struct personality null_device = {
		.name = "null device",
		.device_name = "null0",
		.sysfs_path = "",
		.transport = IBV_TRANSPORT_IB,
		.link_layer = IBV_LINK_LAYER_ETHERNET,
		.port_mtu = IBV_MTU_4096,
		.depth = MAX_DEPTH,
		.sges = 16,
		.read_sges = 16,
		.cq_entries = (1 << 22) - 1,
		.srq_depth = MAX_DEPTH,
		.responder_resources = 16,
		.initiator_depth = 16,
		.has_datagrams = true,
		.grant_inline = grant_inline,
		.ignores_memory_limit = true,
	};

	return &null_device;
}

void lock_device(void)
{
	for (int i = 0; i < DOMAINS; i++)
		lock_domain(&device.domains[i]);
}

void unlock_device(void)
{
	for (int i = 0; i < DOMAINS; i++)
		unlock_domain(&device.domains[i]);
}

int fault(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	if (!device.counters.fault[0])
		vsnprintf(device.counters.fault, sizeof device.counters.fault, format, arguments);
	va_end(arguments);
	return EINVAL;
}

static void stop_peers(void)
{
	LOCKED;
	device.running = false;
}

static void read_counters(struct null_counters *into)
{
	LOCKED;
	*into = device.counters;
	for (int i = 0; i < DOMAINS; i++) {
		into->offered += device.domains[i].offered;
		into->echoed += device.domains[i].echoed;
	}
}

const struct null_control null_control = {
	.dial = dial_peers,
	.start = start_peers,
	.stop = stop_peers,
	.read = read_counters,
	.open_baseline = open_baseline,
	.run_c_loop = run_c_loop,
};

struct ibv_mr *new_mr(void *start, size_t length, uint64_t, unsigned)
{
	if (device.last_key + 1 == MAX_REGIONS)
		return NULL;
	struct ibv_mr *mr = zeroed(sizeof *mr);
	mr->lkey = ++device.last_key;
	device.regions[mr->lkey] = (struct region){.start = (uintptr_t)start, .end = (uintptr_t)start + length};
	return mr;
}

void revoke_key(uint32_t key) { device.regions[key] = (struct region){}; }

struct ibv_cq *new_cq(int entries)
{
	struct cq *cq = zeroed(sizeof *cq);

	cq->ring = zeroed(power_of_two(entries) * sizeof *cq->ring);
	cq->mask = power_of_two(entries) - 1;
	// A CQ has no PD. It moves to the domain of its QPs when it gets one.
	cq->domain = &device.domains[0];
	cq->next = device.cqs;
	device.cqs = cq;
	return &cq->verbs;
}

void fire(struct cq *cq)
{
	cq->armed = false;
	raise_cq_event(&cq->verbs, &cq->event);
}

static struct receives new_receives(uint32_t depth)
{
	uint32_t size = power_of_two(depth);

	return (struct receives){.ring = zeroed(size * sizeof(struct receive)), .mask = size - 1, .depth = depth};
}

struct ibv_srq *new_srq(const struct ibv_srq_attr *attr)
{
	struct srq *srq = zeroed(sizeof *srq);

	srq->receives = new_receives(attr->max_wr);
	return &srq->verbs;
}

int set_srq_limit(struct ibv_srq *, uint32_t) { return EOPNOTSUPP; }

// write_ud_header puts a datagram's IPv4 header at the end of the UD header, as RoCEv2 does.
static void write_ud_header(uint8_t *ud_header)
{
	enum { WORDS = 10, CHECKSUM = 5, VERSION_AND_LENGTH = 0x4500, TTL = 64 };
	uint16_t words[WORDS] = {
		VERSION_AND_LENGTH, 0, 0, 0, TTL << 8 | IPPROTO_UDP, 0,
		PEER_IP >> 16, PEER_IP & 0xffff, HOST_IP >> 16, HOST_IP & 0xffff,
	};
	uint32_t sum = 0;

	for (int i = 0; i < WORDS; i++)
		sum += words[i];
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	words[CHECKSUM] = ~sum;
	for (int i = 0; i < WORDS; i++)
		words[i] = htons(words[i]);
	memcpy(ud_header + UD_HEADER - sizeof words, words, sizeof words);
}

struct ibv_qp *new_qp(struct ibv_pd *pd, const struct ibv_qp_init_attr *init, struct qp_setup *)
{
	struct qp *qp = zeroed(sizeof *qp);

	qp->send_depth = init->cap.max_send_wr;
	qp->max_inline = init->cap.max_inline_data;
	qp->signal_all = init->sq_sig_all;
	if (init->srq) {
		qp->receives = &((struct srq *)init->srq)->receives;
	} else {
		qp->own = new_receives(init->cap.max_recv_wr);
		qp->receives = &qp->own;
	}
	if (init->qp_type == IBV_QPT_UD) {
		qp->header_size = UD_HEADER;
		write_ud_header(qp->ud_header);
	}
	qp->domain = domain_of(pd);
	((struct cq *)init->send_cq)->domain = qp->domain;
	((struct cq *)init->recv_cq)->domain = qp->domain;
	qp->next = device.qps;
	device.qps = qp;
	return &qp->verbs;
}

void qp_modified(void) {}

// A server has no reason to stop a working QP before the process ends.
void fail_qp(struct ibv_qp *qp)
{
	if (qp->state == IBV_QPS_RTS)
		fault("the server stopped QP %u", qp->qp_num);
	qp->state = IBV_QPS_ERR;
}

void remove_qp(struct ibv_qp *qp) { fail_qp(qp); }
