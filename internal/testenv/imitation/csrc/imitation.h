// One library stands in for libibverbs and librdmacm, on a host with one device and one address.
//
// The files in this folder are its control path: the connection manager, and the verbs that create,
// change and destroy objects. They are linked with one data path, nic/ or null/, which posts,
// carries out and polls the work. This header says what each half offers the other.
//
// The library lives for one test or measurement. It frees no id or queue, so their addresses are
// never reused.
#pragma once

#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "control.h"

#pragma GCC visibility push(hidden)

enum {
	// HOST_IP is 192.0.2.1. It is only a label, since nothing is ever sent.
	HOST_IP = 0xc0000201,
	MAX_QPS = 1 << 18,
	MAX_REGIONS = 1 << 16,
	// OUTSIDE_QP is the number under which a peer connects if it has no QP in this process.
	OUTSIDE_QP = 0xffffff,
};

// A personality is the driver that is imitated: its identity, its limits, and its habits, which are
// the ways in which it departs from plain verbs.
struct personality {
	const char *name;
	// These are the names of the device, its folder in sysfs and its network interface.
	const char *device_name, *sysfs_path, *interface;
	uint32_t vendor;
	enum ibv_transport_type transport;
	uint8_t link_layer;
	enum ibv_mtu port_mtu;

	int depth, sges, read_sges, cq_entries, srq_depth;
	int responder_resources, initiator_depth;
	bool has_atomics, has_datagrams, has_dmabuf;
	// ece_options is what a new QP offers, or 0 if the driver has no ECE.
	uint32_t ece_options;
	// grant_inline returns the inline size of a QP that asks for cap, or -1 if the driver refuses
	// such a QP. It is null if the device has no QPs.
	int (*grant_inline)(const struct ibv_qp_cap *cap);

	// These return the bytes that each kind of queue pins. They are null if the kernel holds the
	// rings.
	size_t (*qp_ring)(const struct ibv_qp_cap *cap);
	size_t (*cq_ring)(int entries);
	size_t (*srq_ring)(int depth, int sges);
	bool ignores_memory_limit;

	// These habits show in the control path.
	bool obeys_single_threaded, refuses_large_mtu;
	// A QP that fails ends its connection, and a connection that ends flushes both QPs.
	bool connection_is_qp;
	// established_depths says which read depths an ESTABLISHED event reports on iWARP.
	enum { DEPTHS_OWN, DEPTHS_SWAPPED, DEPTHS_ZERO } established_depths;
	// reject_errno is how a rejection is reported on iWARP.
	int reject_errno;

	// These habits show in the data path of nic/. personalities.c there gives the source of each.
	bool ignores_inline_flag, empty_send_keeps_length, reads_first_sge, merges_write_and_send;
	bool refuses_posts_in_error, crashes_flushing_srq_qp, no_last_wqe_event, loses_second_receive;
	bool reuses_keys, poll_writes_buffers, read_needs_remote_write, misanswers_empty_read;
};

// A queue is a list of structs that each start with a link.
struct link {
	struct link *next;
};

struct queue {
	struct link *first, *last;
	int length;
};

// An event_queue has a descriptor that is readable while the queue holds anything.
struct event_queue {
	struct queue queue;
	int fd;
};

// A cq_event stands for all of a CQ's completion events that have not been fetched. The data path
// keeps one in each CQ, so that raising an event allocates nothing.
struct cq_event {
	struct link link;
	struct ibv_cq *cq;
	int pending;
};

// qp_setup is what the control path knows about a QP. It is kept apart from the QP itself, whose
// layout the data path chooses.
struct qp_setup {
	// verbs is null once the QP has been destroyed.
	struct ibv_qp *verbs;
	struct ibv_qp *peer;
	struct ibv_qp_attr attr;
	size_t pinned;
	bool dialled;
	// next_ece holds the ECE options that the next change of state applies, or 0.
	uint32_t ece, next_ece;
	// connection is the QP's id, on a device with connection_is_qp.
	struct id *connection;
};

// What a data path provides. The control path holds the device's lock when it calls these, except
// for choose_personality, lock_device and unlock_device.

const struct personality *choose_personality(void);
void lock_device(void);
void unlock_device(void);
extern const struct ibv_context_ops datapath;
// Each of these allocates a struct that starts with the verbs object. The caller fills in that
// object, except for an MR's lkey. new_mr returns null if there is no key left.
struct ibv_mr *new_mr(void *start, size_t length, uint64_t iova, unsigned access);
struct ibv_cq *new_cq(int entries);
struct ibv_srq *new_srq(const struct ibv_srq_attr *attr);
struct ibv_qp *new_qp(struct ibv_pd *pd, const struct ibv_qp_init_attr *init, struct qp_setup *setup);
void revoke_key(uint32_t key);
// set_srq_limit returns 0 or an errno.
int set_srq_limit(struct ibv_srq *srq, uint32_t limit);
// qp_modified is called when a QP has been modified into a state other than the error state.
void qp_modified(void);
// fail_qp moves a QP to the error state.
void fail_qp(struct ibv_qp *qp);
// remove_qp is called when a QP is destroyed. It leaves the QP in the error state.
void remove_qp(struct ibv_qp *qp);

// What the control path provides. The variables and the functions that touch shared state need the
// device's lock.

static inline void unlock_at_exit(int *) { unlock_device(); }
// LOCKED holds the device's lock until the end of the block.
#define LOCKED __attribute__((cleanup(unlock_at_exit), unused)) int locked = (lock_device(), 0)

// device.c
extern const struct personality *nic;
extern struct ibv_context context;
extern struct observations seen;
extern struct faults faults;
// single_threaded is set if the device was opened with $MLX5_SINGLE_THREADED, and obeys it.
extern bool single_threaded;
static inline bool is_iwarp(void) { return nic->transport == IBV_TRANSPORT_IWARP; }
// The zero GUID is asked for in the environment, so that it reaches a command that a test starts.
static inline bool has_zero_guid(void) { return getenv("IMITATE_ZERO_GUID"); }
// raise_async reports an event about a QP or an SRQ, and forget_async drops those not yet fetched.
void raise_async(enum ibv_event_type type, void *object);
void forget_async(void *object);

// verbs.c
// pin charges bytes to the locked-memory limit, and reports whether they fit.
bool pin(size_t bytes);
// raise_cq_event reports an event on the channel of cq. It may run beside another call for a
// different channel.
void raise_cq_event(struct ibv_cq *cq, struct cq_event *event);

// qp.c
// qp_numbered returns null if there is no such QP.
struct qp_setup *qp_numbered(uint32_t number);
// modify_qp returns 0 or an errno.
int modify_qp(struct qp_setup *qp, const struct ibv_qp_attr *attr, int mask);

// cm_disconnect.c
// hang_up ends the connection of id, which may be null.
void hang_up(struct id *id);

// cm_id.c
// fail_over takes the lock itself.
void fail_over(void);

// support.c
// crash ends the process. It is called where a real driver would fault or do damage.
__attribute__((noreturn)) void crash(const char *why);
// refuse sets errno, and returns null.
void *refuse(int error);
// zeroed returns memory that starts a cache line. It never fails.
void *zeroed(size_t size);
size_t whole_pages(size_t bytes);
size_t power_of_two(size_t at_least);
void push(struct queue *queue, void *item);
// pop returns null if the queue is empty.
void *pop(struct queue *queue);
// take removes the items that match key, and returns them.
struct queue take(struct queue *queue, bool (*match)(const void *item, const void *key), const void *key);
// open_events returns the descriptor, or -1.
int open_events(struct event_queue *events);
void push_event(struct event_queue *events, void *item);
// Events are fetched in two steps. clear_descriptor comes first, and needs no lock. pop_event then
// returns the oldest event, or null with errno set to EAGAIN.
void clear_descriptor(struct event_queue *events);
void *pop_event(struct event_queue *events);

#pragma GCC visibility pop
