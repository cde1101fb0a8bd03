// The device: how it is found, what it says about itself, and its asynchronous events.
#include <arpa/inet.h>
#include <net/if.h>

#include "imitation.h"

#undef ibv_query_port

enum { COMPLETION_VECTORS = 8, MAX_OBJECTS = 1 << 16 };

static const uint64_t GUID = 0x020000fffe000001;

const struct personality *nic;
struct ibv_context context;
struct observations seen;
struct faults faults;
bool single_threaded;

struct async_event {
	struct link link;
	enum ibv_event_type type;
	void *object;
};

static struct event_queue async_events;

static void observe(struct observations *into)
{
	LOCKED;
	*into = seen;
}

static void inject(struct faults chosen)
{
	LOCKED;
	faults = chosen;
}

const struct control imitation_control = {.observe = observe, .inject = inject, .fail_over = fail_over};

__attribute__((constructor)) static void open_device(void)
{
	static struct ibv_device device = {.node_type = IBV_NODE_CA};

	nic = choose_personality();
	device.transport_type = nic->transport;
	strcpy(device.name, nic->device_name);
	strcpy(device.ibdev_path, nic->sysfs_path);
	context = (struct ibv_context){
		.device = &device,
		.ops = datapath,
		.cmd_fd = -1,
		.async_fd = open_events(&async_events),
		.num_comp_vectors = COMPLETION_VECTORS,
	};
}

// The provider takes its devices from the CM's list, so the list of libibverbs is left empty.
struct ibv_device **ibv_get_device_list(int *) { return NULL; }
void ibv_free_device_list(struct ibv_device **) {}

struct ibv_context **rdma_get_devices(int *count)
{
	static struct ibv_context *contexts[] = {&context, NULL};
	const char *setting = getenv("MLX5_SINGLE_THREADED");

	single_threaded = nic->obeys_single_threaded && setting && !strcmp(setting, "1");
	if (count)
		*count = 1;
	return contexts;
}

void rdma_free_devices(struct ibv_context **) {}

int ibv_query_device(struct ibv_context *, struct ibv_device_attr *attr)
{
	*attr = (struct ibv_device_attr){
		.fw_ver = "imitation",
		.node_guid = has_zero_guid() ? 0 : htobe64(GUID),
		.vendor_id = nic->vendor,
		.phys_port_cnt = 1,
		.max_mr_size = UINT64_MAX,
		.max_mr = MAX_REGIONS - 1,
		.max_pd = MAX_OBJECTS,
		.max_cq = MAX_OBJECTS,
		.max_cqe = nic->cq_entries,
		.max_qp = MAX_QPS,
		.max_qp_wr = nic->depth,
		.max_sge = nic->sges,
		.max_sge_rd = nic->read_sges,
		.max_qp_rd_atom = nic->responder_resources,
		.max_qp_init_rd_atom = nic->initiator_depth,
		.atomic_cap = nic->has_atomics,
		.max_ah = nic->has_datagrams ? MAX_OBJECTS : 0,
	};
	if (nic->srq_depth) {
		attr->max_srq = MAX_OBJECTS;
		attr->max_srq_wr = nic->srq_depth;
		attr->max_srq_sge = nic->sges;
	}
	return 0;
}

int ibv_query_port(struct ibv_context *, uint8_t, struct _compat_ibv_port_attr *compatible)
{
	LOCKED;
	const struct ibv_port_attr attr = {
		.state = faults.port_down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = nic->port_mtu,
		.gid_tbl_len = 1,
		.max_msg_sz = 1 << 30,
		.link_layer = nic->link_layer,
	};

	seen.port_queries++;
	// This entry point fills in the older, shorter struct.
	memcpy(compatible, &attr, offsetof(struct ibv_port_attr, port_cap_flags2));
	return 0;
}

// The one GID is the host's IPv4 address, mapped to IPv6.
ssize_t _ibv_query_gid_table(struct ibv_context *, struct ibv_gid_entry *entry, size_t, uint32_t, size_t)
{
	bool is_roce = !is_iwarp() && nic->link_layer == IBV_LINK_LAYER_ETHERNET;
	uint32_t address = htonl(HOST_IP);

	*entry = (struct ibv_gid_entry){
		.gid.raw = {[10] = 0xff, [11] = 0xff},
		.port_num = 1,
		.gid_type = is_roce ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_IB,
		.ndev_ifindex = nic->interface ? if_nametoindex(nic->interface) : 0,
	};
	memcpy(&entry->gid.raw[12], &address, sizeof address);
	return 1;
}

void raise_async(enum ibv_event_type type, void *object)
{
	struct async_event *event = zeroed(sizeof *event);

	event->type = type;
	event->object = object;
	push_event(&async_events, event);
}

static bool is_about(const void *item, const void *object)
{
	const struct async_event *event = item;

	return event->object == object;
}

void forget_async(void *object) { take(&async_events.queue, is_about, object); }

int ibv_get_async_event(struct ibv_context *, struct ibv_async_event *into)
{
	clear_descriptor(&async_events);
	LOCKED;
	struct async_event *event = pop_event(&async_events);

	if (!event)
		return -1;
	*into = (struct ibv_async_event){.element.qp = event->object, .event_type = event->type};
	free(event);
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *) {}
