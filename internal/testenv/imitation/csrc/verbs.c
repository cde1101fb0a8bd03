// Every verbs object but the QP: PDs, MRs, completion channels, CQs, SRQs and address handles.
//
// No kernel stands behind these objects, so the handle field is free for other uses. A PD's handle
// is its number. The handle of a CQ or an SRQ is the bytes that its ring pins. That of an MR is
// DMABUF_HANDLE if it pins none of the process's pages.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "imitation.h"

#undef ibv_reg_mr

enum { DMABUF_HANDLE = 1 };

struct comp_channel {
	struct ibv_comp_channel verbs;
	struct event_queue events;
};

struct ibv_pd *ibv_alloc_pd(struct ibv_context *owner)
{
	LOCKED;
	static uint32_t pd_count;
	struct ibv_pd *pd = zeroed(sizeof *pd);

	pd->context = owner;
	pd->handle = pd_count++;
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *) { return 0; }

// This follows the kernel's ib_umem_get, for a process without CAP_IPC_LOCK.
bool pin(size_t bytes)
{
	struct rlimit limit;

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (!nic->ignores_memory_limit && seen.pinned + bytes > limit.rlim_cur) {
		seen.pins_refused++;
		return false;
	}
	seen.pinned += bytes;
	return true;
}

static size_t pinned_by(void *start, size_t length) { return whole_pages((uintptr_t)start % getpagesize() + length); }

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, unsigned access)
{
	LOCKED;
	// Both addresses must have the same offset in their page (core/uverbs_cmd.c: ib_uverbs_reg_mr).
	if (iova % getpagesize() != (uintptr_t)start % getpagesize())
		return refuse(EINVAL);
	if (!pin(pinned_by(start, length)))
		return refuse(ENOMEM);
	struct ibv_mr *mr = new_mr(start, length, iova, access);
	if (!mr) {
		seen.pinned -= pinned_by(start, length);
		return refuse(ENOMEM);
	}
	mr->context = pd->context;
	mr->pd = pd;
	mr->addr = start;
	mr->length = length;
	mr->rkey = mr->lkey;
	if (access & IBV_ACCESS_RELAXED_ORDERING)
		seen.relaxed_regions++;
	return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t length, int access)
{
	// This older entry point knows none of the optional flags.
	if (access & IBV_ACCESS_OPTIONAL_RANGE)
		return refuse(EINVAL);
	return ibv_reg_mr_iova2(pd, start, length, (uintptr_t)start, access);
}

// A memfd stands in for a dmabuf. The device reaches it through a mapping whose address nobody else
// learns, and which stays until the process ends. The checks are those of
// core/uverbs_std_types_mr.c and core/umem_dmabuf.c.
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	LOCKED;
	const int known = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
		IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_RELAXED_ORDERING;
	bool peers_write = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
	struct stat file;

	if (!nic->has_dmabuf)
		return refuse(EOPNOTSUPP);
	if (iova % getpagesize() != offset % getpagesize())
		return refuse(EINVAL);
	if (access & ~known || (peers_write && !(access & IBV_ACCESS_LOCAL_WRITE)))
		return refuse(EINVAL);
	if (fstat(fd, &file))
		return refuse(EBADF);
	bool is_dmabuf = fcntl(fd, F_GET_SEALS) >= 0;
	if (!is_dmabuf || !length || offset + length < offset || offset + length > (uint64_t)file.st_size)
		return refuse(EINVAL);
	uint8_t *bytes = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	struct ibv_mr *mr = bytes == MAP_FAILED ? NULL : new_mr(bytes + offset, length, iova, access);
	if (!mr)
		return refuse(ENOMEM);
	mr->context = pd->context;
	mr->pd = pd;
	mr->addr = (void *)offset;
	mr->length = length;
	mr->rkey = mr->lkey;
	mr->handle = DMABUF_HANDLE;
	return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	LOCKED;
	if (mr->handle != DMABUF_HANDLE)
		seen.pinned -= pinned_by(mr->addr, mr->length);
	revoke_key(mr->lkey);
	return 0;
}

static struct event_queue *events_of(struct ibv_comp_channel *channel)
{
	return &((struct comp_channel *)channel)->events;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *owner)
{
	struct comp_channel *channel = zeroed(sizeof *channel);

	channel->verbs.context = owner;
	channel->verbs.fd = open_events(&channel->events);
	return channel->verbs.fd < 0 ? NULL : &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd) ? errno : 0; }

void raise_cq_event(struct ibv_cq *cq, struct cq_event *event)
{
	event->cq = cq;
	event->pending++;
	if (event->pending == 1)
		push_event(events_of(cq->channel), event);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	clear_descriptor(events_of(channel));
	LOCKED;
	struct cq_event *event = pop_event(events_of(channel));

	if (!event)
		return -1;
	event->pending--;
	if (event->pending)
		push_event(events_of(channel), event);
	*cq = event->cq;
	*cq_context = event->cq->cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *, unsigned) {}

struct ibv_cq *ibv_create_cq(struct ibv_context *owner, int entries, void *cq_context,
	struct ibv_comp_channel *channel, int vector)
{
	LOCKED;
	if (entries < 1 || entries > nic->cq_entries)
		return refuse(EINVAL);
	if (vector < 0 || vector >= owner->num_comp_vectors)
		return refuse(EINVAL);
	size_t ring = nic->cq_ring ? whole_pages(nic->cq_ring(entries)) : 0;
	if (!pin(ring))
		return refuse(ENOMEM);
	if (channel)
		seen.vectors |= 1u << vector;

	struct ibv_cq *cq = new_cq(entries);
	*cq = (struct ibv_cq){
		.context = owner, .channel = channel, .cq_context = cq_context, .handle = ring, .cqe = entries,
	};
	return cq;
}

static bool is_event_of(const void *item, const void *cq)
{
	const struct cq_event *event = item;

	return event->cq == cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	LOCKED;
	if (cq->channel)
		take(&events_of(cq->channel)->queue, is_event_of, cq);
	seen.pinned -= cq->handle;
	return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	LOCKED;
	int depth = init->attr.max_wr;
	int sges = init->attr.max_sge;

	if (!nic->srq_depth)
		return refuse(EOPNOTSUPP);
	if (depth > nic->srq_depth || sges > nic->sges)
		return refuse(EINVAL);
	size_t ring = nic->srq_ring ? whole_pages(nic->srq_ring(depth, sges)) : 0;
	if (!pin(ring))
		return refuse(ENOMEM);

	struct ibv_srq *srq = new_srq(&init->attr);
	*srq = (struct ibv_srq){.context = pd->context, .srq_context = init->srq_context, .pd = pd, .handle = ring};
	return srq;
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int)
{
	LOCKED;
	return set_srq_limit(srq, attr->srq_limit);
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	LOCKED;
	forget_async(srq);
	seen.pinned -= srq->handle;
	return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *)
{
	if (!nic->has_datagrams)
		return refuse(EOPNOTSUPP);
	struct ibv_ah *ah = zeroed(sizeof *ah);
	*ah = (struct ibv_ah){.context = pd->context, .pd = pd};
	return ah;
}

int ibv_destroy_ah(struct ibv_ah *) { return 0; }
