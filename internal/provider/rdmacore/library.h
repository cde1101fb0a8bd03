// The library functions that this package calls. Each NAME in the lists below becomes a function
// rl_NAME, which cgo can call once rl_load has succeeded.
//
// Signals are blocked during a call, for the reasons that library.c gives. The functions in the
// QUICK and ECE lists never wait for a driver, and so are called with signals unblocked.
#pragma once

#include <errno.h>
#include <stdbool.h>

#include "abi.h"

#define RL_VERBS(X) \
	X(struct ibv_device **, ibv_get_device_list, (int *a), (a)) \
	X(void, ibv_free_device_list, (struct ibv_device **a), (a)) \
	X(int, ibv_query_device, (struct ibv_context *a, struct ibv_device_attr *b), (a, b)) \
	X(int, ibv_query_port, (struct ibv_context *a, uint8_t b, struct ibv_port_attr *c), (a, b, c)) \
	X(int, ibv_get_async_event, (struct ibv_context *a, struct ibv_async_event *b), (a, b)) \
	X(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *a), (a)) \
	X(int, ibv_dealloc_pd, (struct ibv_pd *a), (a)) \
	X(struct ibv_mr *, ibv_reg_mr, (struct ibv_pd *a, uintptr_t b, size_t c, int d), (a, b, c, d)) \
	X(int, ibv_dereg_mr, (struct ibv_mr *a), (a)) \
	X(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *a), (a)) \
	X(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *a), (a)) \
	X(struct ibv_cq *, ibv_create_cq, \
	  (struct ibv_context *a, int b, void *c, struct ibv_comp_channel *d, int e), (a, b, c, d, e)) \
	X(int, ibv_destroy_cq, (struct ibv_cq *a), (a)) \
	X(struct ibv_srq *, ibv_create_srq, (struct ibv_pd *a, struct ibv_srq_init_attr *b), (a, b)) \
	X(int, ibv_modify_srq, (struct ibv_srq *a, struct ibv_srq_attr *b, int c), (a, b, c)) \
	X(int, ibv_destroy_srq, (struct ibv_srq *a), (a)) \
	X(struct ibv_qp *, ibv_create_qp, (struct ibv_pd *a, struct ibv_qp_init_attr *b), (a, b)) \
	X(int, ibv_modify_qp, (struct ibv_qp *a, struct ibv_qp_attr *b, int c), (a, b, c)) \
	X(int, ibv_query_qp, (struct ibv_qp *a, struct ibv_qp_attr *b, int c, struct ibv_qp_init_attr *d), (a, b, c, d)) \
	X(int, ibv_destroy_qp, (struct ibv_qp *a), (a)) \
	X(struct ibv_ah *, ibv_create_ah, (struct ibv_pd *a, struct ibv_ah_attr *b), (a, b)) \
	X(int, ibv_destroy_ah, (struct ibv_ah *a), (a)) \
	X(int, ibv_attach_mcast, (struct ibv_qp *a, uint64_t *b, uint16_t c), (a, b, c)) \
	X(int, ibv_detach_mcast, (struct ibv_qp *a, uint64_t *b, uint16_t c), (a, b, c))

#define RL_VERBS_QUICK(X) \
	X(void, ibv_ack_async_event, (struct ibv_async_event *a), (a)) \
	X(int, ibv_get_cq_event, (struct ibv_comp_channel *a, struct ibv_cq **b, void **c), (a, b, c)) \
	X(void, ibv_ack_cq_events, (struct ibv_cq *a, unsigned b), (a, b))

#define RL_CM(X) \
	X(struct ibv_context **, rdma_get_devices, (int *a), (a)) \
	X(void, rdma_free_devices, (struct ibv_context **a), (a)) \
	X(struct rdma_event_channel *, rdma_create_event_channel, (void), ()) \
	X(void, rdma_destroy_event_channel, (struct rdma_event_channel *a), (a)) \
	X(int, rdma_get_cm_event, (struct rdma_event_channel *a, struct rdma_cm_event **b), (a, b)) \
	X(int, rdma_create_id, (struct rdma_event_channel *a, struct rdma_cm_id **b, uintptr_t c, int d), (a, b, c, d)) \
	X(int, rdma_destroy_id, (struct rdma_cm_id *a), (a)) \
	X(int, rdma_migrate_id, (struct rdma_cm_id *a, struct rdma_event_channel *b), (a, b)) \
	X(int, rdma_bind_addr, (struct rdma_cm_id *a, struct sockaddr_storage *b), (a, b)) \
	X(int, rdma_listen, (struct rdma_cm_id *a, int b), (a, b)) \
	X(int, rdma_resolve_addr, \
	  (struct rdma_cm_id *a, struct sockaddr_storage *b, struct sockaddr_storage *c, int d), (a, b, c, d)) \
	X(int, rdma_resolve_route, (struct rdma_cm_id *a, int b), (a, b)) \
	X(int, rdma_connect, (struct rdma_cm_id *a, struct rdma_conn_param *b), (a, b)) \
	X(int, rdma_accept, (struct rdma_cm_id *a, struct rdma_conn_param *b), (a, b)) \
	X(int, rdma_reject, (struct rdma_cm_id *a, const void *b, uint8_t c), (a, b, c)) \
	X(int, rdma_establish, (struct rdma_cm_id *a), (a)) \
	X(int, rdma_notify, (struct rdma_cm_id *a, int b), (a, b)) \
	X(int, rdma_disconnect, (struct rdma_cm_id *a), (a)) \
	X(int, rdma_join_multicast_ex, (struct rdma_cm_id *a, struct rdma_cm_join_mc_attr_ex *b, uintptr_t c), (a, b, c)) \
	X(int, rdma_leave_multicast, (struct rdma_cm_id *a, struct sockaddr_storage *b), (a, b))

#define RL_CM_QUICK(X) \
	X(int, rdma_ack_cm_event, (struct rdma_cm_event *a), (a)) \
	X(int, rdma_set_option, (struct rdma_cm_id *a, int b, int c, void *d, size_t e), (a, b, c, d, e)) \
	X(int, rdma_init_qp_attr, (struct rdma_cm_id *a, struct ibv_qp_attr *b, int *c), (a, b, c))

// These came with rdma-core 31, so call them only if rl_has_ece returns true. They do not enter the
// kernel.
#define RL_VERBS_ECE(X) \
	X(int, ibv_query_ece, (struct ibv_qp *a, struct ibv_ece *b), (a, b)) \
	X(int, ibv_set_ece, (struct ibv_qp *a, struct ibv_ece *b), (a, b))

#define RL_CM_ECE(X) \
	X(int, rdma_set_local_ece, (struct rdma_cm_id *a, struct ibv_ece *b), (a, b)) \
	X(int, rdma_get_remote_ece, (struct rdma_cm_id *a, struct ibv_ece *b), (a, b))

#define RL_DECLARE(result, name, parameters, arguments) result rl_##name parameters;
RL_VERBS(RL_DECLARE)
RL_VERBS_QUICK(RL_DECLARE)
RL_CM(RL_DECLARE)
RL_CM_QUICK(RL_DECLARE)
RL_VERBS_ECE(RL_DECLARE)
RL_CM_ECE(RL_DECLARE)

bool rl_has_ece(void);

enum { RL_LIBIBVERBS, RL_LIBRDMACM };

// rl_load opens a library and finds its functions. On success it returns 0, with the file's path in
// text. On failure it returns -1, with the loader's message in text.
int rl_load(int library, const char *name, char *text, size_t size);

// rl_query_gid_table returns how many entries it filled, or a negated errno.
// Before rdma-core 32 that is always ENOSYS.
long rl_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t count);

// rl_register_at is ibv_reg_mr_iova2. Before rdma-core 28, which lacks that function, it leaves out
// the optional access flags and sets *iova to start.
struct ibv_mr *rl_register_at(struct ibv_pd *pd, uintptr_t start, size_t length, uint64_t *iova, unsigned access,
			      unsigned optional);

// rl_register_dmabuf is ibv_reg_dmabuf_mr. That came with rdma-core 34, so call it only if
// rl_has_dmabuf returns true.
bool rl_has_dmabuf(void);
struct ibv_mr *rl_register_dmabuf(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access);

// These three take as an argument a pointer that the library wants inside a struct, because cgo
// forbids passing a struct that holds a Go pointer.
int rl_connect(struct rdma_cm_id *id, struct rdma_conn_param param, const void *data);
int rl_accept(struct rdma_cm_id *id, struct rdma_conn_param param, const void *data);
int rl_join(struct rdma_cm_id *id, struct sockaddr_storage *group, uint32_t flags, uintptr_t handle);

// rl_start_thread starts a detached thread that takes no signals. It returns 0 or an errno.
int rl_start_thread(void *(*run)(void *), void *argument);

// rl_discover returns once libibverbs knows the devices that exist now. discovery.c says why.
void rl_discover(void);

// rl_next_cq returns the address of a CQ that has raised an event, or 0 with errno set.
uintptr_t rl_next_cq(uintptr_t channel);

// rl_ack_cq acknowledges the given number of a CQ's events.
void rl_ack_cq(uintptr_t cq, unsigned events);
