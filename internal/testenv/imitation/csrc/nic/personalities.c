// Each NIC as rdma-core 44 (providers/) and Linux 6.12 (drivers/infiniband/) describe it. Nothing
// here was measured on hardware. Where firmware sets a limit, the figure is a plausible one.
#include "nic.h"

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static int inline_up_to(int most, const struct ibv_qp_cap *cap)
{
	return (int)cap->max_inline_data <= most ? (int)cap->max_inline_data : -1;
}

// These serve several drivers.
static int inline_96(const struct ibv_qp_cap *cap) { return inline_up_to(96, cap); }
static size_t small_cq(int entries) { return power_of_two(entries + 1) * 32; }

// mlx5/verbs.c: mlx5_calc_send_wqe, mlx5_calc_sq_size and mlx5_calc_rq_size.
// mlx5/srq.c: mlx5_alloc_srq_buf.
enum { MLX5_OVERHEAD = 192, MLX5_INLINE_HEADER = 4, MLX5_MAX_ENTRY = 1024, MLX5_MAX_SEND_RING = 32768 * 64 };

static size_t mlx5_entry(const struct ibv_qp_cap *cap)
{
	size_t inline_size = cap->max_inline_data ? MLX5_INLINE_HEADER + cap->max_inline_data : 0;

	return (MLX5_OVERHEAD + larger(16 * cap->max_send_sge, inline_size) + 63) & ~63;
}

static int mlx5_inline(const struct ibv_qp_cap *cap)
{
	size_t entry = mlx5_entry(cap);

	if (entry > MLX5_MAX_ENTRY || cap->max_send_wr * entry > MLX5_MAX_SEND_RING)
		return -1;
	return entry - MLX5_OVERHEAD - MLX5_INLINE_HEADER;
}

static size_t mlx5_qp(const struct ibv_qp_cap *cap)
{
	size_t receives = cap->max_recv_wr ? power_of_two(cap->max_recv_wr) * power_of_two(16 * cap->max_recv_sge) : 0;

	return power_of_two(cap->max_send_wr * mlx5_entry(cap)) + receives;
}

static size_t mlx5_cq(int entries) { return power_of_two(entries + 1) * 64; }
static size_t mlx5_srq(int depth, int sges) { return power_of_two(2 * depth + 1) * power_of_two(16 + 16 * sges); }

// bnxt_re/verbs.c: bnxt_re_check_qp_limits, bnxt_re_alloc_queues and bnxt_re_create_cq.
static size_t bnxt_qp(const struct ibv_qp_cap *cap)
{
	size_t sends = power_of_two(cap->max_send_wr + 1 + 128);
	size_t receives = cap->max_recv_wr ? power_of_two(cap->max_recv_wr + 1) : 0;

	return whole_pages(sends * 128 + sends * 16) + receives * 128;
}

static size_t bnxt_srq(int depth, int) { return power_of_two(depth + 1) * 128; }

// irdma/uk.c: irdma_get_wqe_shift and irdma_get_sqdepth.
// irdma/uverbs.c: irdma_vmapped_qp and get_cq_size.
static int irdma_inline(const struct ibv_qp_cap *cap) { return inline_up_to(101, cap); }

static int irdma_quanta(uint32_t sges, uint32_t inline_size)
{
	if (sges <= 1 && inline_size <= 8)
		return 1;
	if (sges < 4 && inline_size <= 39)
		return 2;
	return sges < 8 ? 4 : 8;
}

static size_t irdma_qp(const struct ibv_qp_cap *cap)
{
	size_t sends = power_of_two(cap->max_send_wr * irdma_quanta(cap->max_send_sge, cap->max_inline_data) + 258);
	size_t receives = power_of_two(cap->max_recv_wr * irdma_quanta(cap->max_recv_sge, 0) + 1);

	return whole_pages(sends * 32) + whole_pages(receives * 32) + 64;
}

static size_t irdma_cq(int entries) { return (entries + 1) * 2 * 32; }

// erdma/erdma_verbs.c: erdma_alloc_qp_buf_and_db and erdma_create_cq.
static size_t erdma_qp(const struct ibv_qp_cap *cap)
{
	return whole_pages(power_of_two(cap->max_send_wr * 4) * 32) + power_of_two(cap->max_recv_wr) * 32;
}

// hw/cxgb4/qp.c: c4iw_create_qp always grants T4_MAX_SEND_INLINE.
static int cxgb4_inline(const struct ibv_qp_cap *cap) { return cap->max_inline_data <= 280 ? 280 : -1; }
// sw/rdmavt/qp.c: rvt_create_qp accepts any size, and answers 0.
static int no_inline(const struct ibv_qp_cap *) { return 0; }
// Neither mana's provider nor its driver looks at the size.
static int any_inline(const struct ibv_qp_cap *cap) { return cap->max_inline_data; }

#define ROCE .link_layer = IBV_LINK_LAYER_ETHERNET
#define INFINIBAND .link_layer = IBV_LINK_LAYER_INFINIBAND
#define IWARP .transport = IBV_TRANSPORT_IWARP, .link_layer = IBV_LINK_LAYER_ETHERNET, .connection_is_qp = true
// On an iWARP NIC, though not on siw, the answer to a READ arrives as a write.
#define IWARP_NIC IWARP, .read_needs_remote_write = true
#define READ_DEPTHS(depth) .responder_resources = depth, .initiator_depth = depth

// hw/mlx5/mr.c: pop_mkey_locked hands out the key that was freed last.
// mlx5/cq.c: handle_responder copies small messages.
#define MLX5 \
	.vendor = 0x02c9, .sges = 30, .read_sges = 30, .cq_entries = 4194303, .srq_depth = 32767, READ_DEPTHS(16), \
	.grant_inline = mlx5_inline, .qp_ring = mlx5_qp, .cq_ring = mlx5_cq, .srq_ring = mlx5_srq, \
	.has_atomics = true, .has_dmabuf = true, \
	.reuses_keys = true, .poll_writes_buffers = true, .obeys_single_threaded = true
// irdma/uk.c: irdma_uk_rdma_read and irdma_uk_rdma_write take the first SGE even of an empty list.
#define IRDMA \
	.vendor = 0x8086, .depth = 4063, .sges = 13, .read_sges = 13, .cq_entries = 1048575, \
	.responder_resources = 127, .initiator_depth = 255, .has_dmabuf = true, \
	.grant_inline = irdma_inline, .qp_ring = irdma_qp, .cq_ring = irdma_cq, .reads_first_sge = true
// A driver of which only a habit or two is imitated gets the limits of a plain RoCE device.
#define PLAIN_ROCE \
	ROCE, .depth = 4096, .sges = 4, .read_sges = 4, .cq_entries = 65535, .srq_depth = 4096, READ_DEPTHS(16)

static const struct personality personalities[] = {
	// This depth counts the blocks of the ring.
	{.name = "mlx5-ib", MLX5, INFINIBAND, .depth = 32768},
	// This depth counts the smallest requests (hw/mlx5/main.c: mlx5_ib_calc_max_qp_wr).
	{.name = "mlx5-roce", MLX5, ROCE, .depth = 8192, .ece_options = 0x10000003},
	{
		.name = "bnxt_re", .vendor = 0x14e4, ROCE, .has_dmabuf = true,
		.depth = 65407, .sges = 6, .read_sges = 6, .cq_entries = 1048575, .srq_depth = 65534, READ_DEPTHS(126),
		.grant_inline = inline_96, .qp_ring = bnxt_qp, .cq_ring = small_cq, .srq_ring = bnxt_srq,
		// bnxt_re/verbs.c: bnxt_re_poll_flush_wqes follows the null receive queue of a QP on an
		// SRQ.
		.crashes_flushing_srq_qp = true,
		// bnxt_re/verbs.c: bnxt_re_post_send does not reset the length for a request without SGEs.
		.empty_send_keeps_length = true,
		// hw/bnxt_re/ib_verbs.c: bnxt_re_modify_qp.
		.refuses_large_mtu = true,
	},
	{.name = "irdma-roce", IRDMA, ROCE},
	{
		.name = "irdma-iwarp", IRDMA, IWARP_NIC, .reject_errno = ECONNREFUSED,
		// hw/irdma/cm.c: irdma_get_cmevent_info gives its own IRD, which the CM reports as the
		// initiator depth.
		.established_depths = DEPTHS_SWAPPED,
	},
	{
		.name = "cxgb4", .vendor = 0x1425, IWARP_NIC, .reject_errno = ECONNREFUSED,
		.depth = 8192, .sges = 4, .read_sges = 1, .cq_entries = 32767, .srq_depth = 8192, READ_DEPTHS(32),
		.grant_inline = cxgb4_inline,
		// cxgb4/qp.c: c4iw_post_send and build_rdma_write_cmpl.
		.merges_write_and_send = true, .refuses_posts_in_error = true,
	},
	{
		.name = "hfi1", .vendor = 0x1175, INFINIBAND,
		.depth = 16383, .sges = 96, .read_sges = 96, .cq_entries = 3145727, .srq_depth = 131071, READ_DEPTHS(16),
		.has_atomics = true, .grant_inline = no_inline, .ignores_inline_flag = true,
	},
	{
		.name = "erdma", .vendor = 0x1ded, IWARP_NIC, .reject_errno = ECONNRESET,
		// A receive has one SGE, and user space is told the lesser of the two queues' limits.
		.depth = 8192, .sges = 1, .read_sges = 1, .cq_entries = 1048576, READ_DEPTHS(128),
		.grant_inline = inline_96, .qp_ring = erdma_qp, .cq_ring = small_cq,
		// hw/erdma/erdma_cm.c: erdma_cm_upcall.
		.established_depths = DEPTHS_ZERO,
		// erdma_verbs.c: erdma_create_stag has no varying byte, though it goes round its table
		// first.
		.reuses_keys = true,
	},
	// siw is no NIC, but a guest shows its stalled first frame only once in some hundreds of dials.
	{
		.name = "siw", .vendor = 0x626d74, IWARP, .reject_errno = ECONNRESET,
		// sw/siw/siw.h. A READ's destination needs only local write (siw_qp_rx.c: siw_proc_rresp).
		.depth = 32768, .sges = 6, .read_sges = 1, .cq_entries = 3276800, READ_DEPTHS(128),
		.grant_inline = inline_96,
		// siw_qp.c: siw_activate_tx.
		.misanswers_empty_read = true,
	},
	// sw/rxe is no NIC either, but a guest shows its faults only by chance.
	{.name = "rxe", .vendor = 0xffffff, PLAIN_ROCE, .grant_inline = inline_96},
	{
		// hw/efa/efa_main.c leaves the node type unspecified.
		.name = "efa", .vendor = 0x1d0f, .transport = IBV_TRANSPORT_UNSPECIFIED,
		.depth = 4096, .sges = 2, .cq_entries = 32768,
	},
	{.name = "mana", PLAIN_ROCE, .grant_inline = any_inline, .ignores_inline_flag = true},
	{
		.name = "qedr", .vendor = 0x1077, PLAIN_ROCE, .grant_inline = inline_96, .no_last_wqe_event = true,
		// hw/qedr/verbs.c: qedr_reg_user_mr takes the lowest free index, with a key byte of 0.
		.reuses_keys = true,
	},
};

static struct personality personality_named(const char *name)
{
	for (size_t i = 0; name && i < sizeof personalities / sizeof *personalities; i++)
		if (!strcmp(personalities[i].name, name))
			return personalities[i];
	crash("$IMITATE names no personality");
}

// apply_variant changes a personality so that one of rdmaloop's quirks no longer helps it. A test
// can then show what that quirk is for.
static void apply_variant(struct personality *personality, const char *variant)
{
	if (!strcmp(variant, "no-vendor")) {
		personality->vendor = 0;
	} else if (!strcmp(variant, "infiniband")) {
		personality->transport = IBV_TRANSPORT_IB;
		personality->link_layer = IBV_LINK_LAYER_INFINIBAND;
	} else if (!strcmp(variant, "loses-two-receives")) {
		personality->loses_second_receive = true;
	} else {
		crash("$IMITATE_VARIANT names no variant");
	}
}

const struct personality *choose_personality(void)
{
	static struct personality chosen;
	const char *variant = getenv("IMITATE_VARIANT");

	chosen = personality_named(getenv("IMITATE"));
	chosen.device_name = "nic0";
	chosen.sysfs_path = "/sys/class/infiniband/nic0";
	chosen.interface = "eth0";
	chosen.port_mtu = IBV_MTU_1024;
	if (variant && *variant)
		apply_variant(&chosen, variant);
	return &chosen;
}
