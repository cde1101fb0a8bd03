//go:build cgo && linux

#define _GNU_SOURCE
#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

// hold_signals blocks this thread's signals, and returns the earlier mask. A signal must not reach
// a thread that is inside a driver, for three reasons:
//  - siw's connect is a blocking TCP connect. On a signal the kernel abandons and restarts it,
//    although the peer already has the first connection.
//  - siw's other calls discard the process's pending signals.
//  - The libraries retry nothing after EINTR.
//
// Go's other threads take the signals meanwhile. The signals of faults stay unblocked, so that a
// crash is still reported.
static sigset_t hold_signals(void)
{
	static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT};
	sigset_t held, before;

	sigfillset(&held);
	for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
		sigdelset(&held, faults[i]);
	pthread_sigmask(SIG_BLOCK, &held, &before);
	return before;
}

static void restore_signals(const sigset_t *before)
{
	int error = errno;

	pthread_sigmask(SIG_SETMASK, before, NULL);
	errno = error;
}

// UNINTERRUPTED holds signals back until the end of the block.
#define UNINTERRUPTED __attribute__((cleanup(restore_signals), unused)) sigset_t before = hold_signals()

#define RL_DEFINE(result, name, parameters, arguments) \
	static result (*name) parameters; \
	result rl_##name parameters { UNINTERRUPTED; return name arguments; }
RL_VERBS(RL_DEFINE)
RL_CM(RL_DEFINE)

#define RL_DEFINE_QUICK(result, name, parameters, arguments) \
	static result (*name) parameters; \
	result rl_##name parameters { return name arguments; }
RL_VERBS_QUICK(RL_DEFINE_QUICK)
RL_CM_QUICK(RL_DEFINE_QUICK)
RL_VERBS_ECE(RL_DEFINE_QUICK)
RL_CM_ECE(RL_DEFINE_QUICK)

bool rl_has_ece(void) { return ibv_query_ece && ibv_set_ece && rdma_set_local_ece && rdma_get_remote_ece; }

static long (*query_gid_table)(struct ibv_context *, struct ibv_gid_entry *, size_t, uint32_t, size_t);
static struct ibv_mr *(*reg_mr_iova2)(struct ibv_pd *, uintptr_t, size_t, uint64_t, unsigned);
static struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int);

// dlsym picks each symbol's default version, which is the one that abi.h describes.
#define RL_FIND(result, name, parameters, arguments) \
	name = symbol = dlsym(handle, #name); \
	if (!symbol) \
		goto fail;
#define RL_FIND_OPTIONAL(result, name, parameters, arguments) name = dlsym(handle, #name);

int rl_load(int library, const char *name, char *text, size_t size)
{
	void *symbol, *handle = dlopen(name, RTLD_NOW);
	const char *complaint;
	Dl_info info;

	if (!handle)
		goto fail;
	if (library == RL_LIBIBVERBS) {
		query_gid_table = dlsym(handle, "_ibv_query_gid_table");
		reg_mr_iova2 = dlsym(handle, "ibv_reg_mr_iova2");
		reg_dmabuf_mr = dlsym(handle, "ibv_reg_dmabuf_mr");
		RL_VERBS_ECE(RL_FIND_OPTIONAL)
		RL_VERBS(RL_FIND)
		RL_VERBS_QUICK(RL_FIND)
	} else {
		RL_CM_ECE(RL_FIND_OPTIONAL)
		RL_CM(RL_FIND)
		RL_CM_QUICK(RL_FIND)
	}
	snprintf(text, size, "%s", dladdr(symbol, &info) ? info.dli_fname : name);
	return 0;

fail:
	complaint = dlerror();
	snprintf(text, size, "%s", complaint ? complaint : "unknown error");
	if (handle)
		dlclose(handle);
	return -1;
}

long rl_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t count)
{
	UNINTERRUPTED;

	return query_gid_table ? query_gid_table(context, entries, count, 0, sizeof *entries) : -ENOSYS;
}

struct ibv_mr *rl_register_at(struct ibv_pd *pd, uintptr_t start, size_t length, uint64_t *iova, unsigned access,
			      unsigned optional)
{
	UNINTERRUPTED;

	if (reg_mr_iova2 && (optional || *iova != start))
		return reg_mr_iova2(pd, start, length, *iova, access | optional);
	*iova = start;
	return ibv_reg_mr(pd, start, length, access);
}

bool rl_has_dmabuf(void) { return reg_dmabuf_mr; }

struct ibv_mr *rl_register_dmabuf(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	UNINTERRUPTED;

	return reg_dmabuf_mr(pd, offset, length, iova, fd, access);
}

int rl_connect(struct rdma_cm_id *id, struct rdma_conn_param param, const void *data)
{
	param.private_data = data;
	return rl_rdma_connect(id, &param);
}

int rl_accept(struct rdma_cm_id *id, struct rdma_conn_param param, const void *data)
{
	param.private_data = data;
	return rl_rdma_accept(id, &param);
}

int rl_join(struct rdma_cm_id *id, struct sockaddr_storage *group, uint32_t flags, uintptr_t handle)
{
	struct rdma_cm_join_mc_attr_ex attr = {
		.comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
		.join_flags = flags,
		.addr = group,
	};
	return rl_rdma_join_multicast_ex(id, &attr, handle);
}

int rl_start_thread(void *(*run)(void *), void *argument)
{
	sigset_t all, before;
	pthread_t thread;

	// The thread inherits this mask, and so leaves the process's signals to Go.
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int error = pthread_create(&thread, NULL, run, argument);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error ? error : pthread_detach(thread);
}

uintptr_t rl_next_cq(uintptr_t channel)
{
	struct ibv_cq *cq;
	void *context;

	return ibv_get_cq_event((struct ibv_comp_channel *)channel, &cq, &context) ? 0 : (uintptr_t)cq;
}

void rl_ack_cq(uintptr_t cq, unsigned events)
{
	ibv_ack_cq_events((struct ibv_cq *)cq, events);
}
