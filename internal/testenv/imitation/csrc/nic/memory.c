// Memory keys, and what they grant.
#include "nic.h"

// A key is its region's index, above a low byte that is always 0.
enum { KEY_SHIFT = 8 };

struct region {
	struct ibv_mr verbs;
	unsigned access;
	uint64_t iova;
	// start is where the device finds the bytes. For a dmabuf, verbs.addr is only an offset.
	uint8_t *start;
};

static struct region *regions[MAX_REGIONS];
static uint32_t region_count;
// freed is a stack of the indexes that are given out again, as by hw/mlx5/mr.c: pop_mkey_locked.
static uint32_t freed[MAX_REGIONS], freed_count;

struct ibv_mr *new_mr(void *start, size_t, uint64_t iova, unsigned access)
{
	if (region_count + 1 == MAX_REGIONS)
		return NULL;
	uint32_t index = freed_count ? freed[--freed_count] : ++region_count;
	struct region *region = zeroed(sizeof *region);

	*region = (struct region){.verbs.lkey = index << KEY_SHIFT, .access = access, .iova = iova, .start = start};
	regions[index] = region;
	return &region->verbs;
}

void revoke_key(uint32_t key)
{
	regions[key >> KEY_SHIFT] = NULL;
	if (nic->reuses_keys)
		freed[freed_count++] = key >> KEY_SHIFT;
}

uint8_t *reach(struct ibv_pd *pd, uint32_t key, uint64_t address, uint64_t length, unsigned access)
{
	uint32_t index = key >> KEY_SHIFT;
	struct region *region = index < MAX_REGIONS ? regions[index] : NULL;

	if (!region || region->verbs.lkey != key || region->verbs.pd != pd)
		return NULL;
	if ((region->access & access) != access)
		return NULL;
	uint64_t offset = address - region->iova;
	if (offset > region->verbs.length || length > region->verbs.length - offset)
		return NULL;
	return region->start + offset;
}
