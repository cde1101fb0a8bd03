//go:build cgo && linux

// librdmacm 44 sorts devices by the low 32 bits of their addresses, and merges by all 64. If two
// records lie 2 GiB apart, it can drop a working device for good when another comes or goes.
// malloc gives threads arenas that far apart, and Go calls from any thread. So one thread
// always looks first, and libibverbs, which keeps its records, makes them all in that one's arena.

#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>

#include "library.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static bool started, wanted;

static void *discover(void *unused)
{
	pthread_setname_np(pthread_self(), "rdmaloop-list");
	pthread_mutex_lock(&lock);
	for (;;) {
		while (!wanted)
			pthread_cond_wait(&changed, &lock);
		struct ibv_device **devices = rl_ibv_get_device_list(NULL);
		if (devices)
			rl_ibv_free_device_list(devices);
		wanted = false;
		pthread_cond_broadcast(&changed);
	}
	return unused;
}

void rl_discover(void)
{
	pthread_mutex_lock(&lock);
	// Without the thread the devices are still found, by whichever one asks.
	started = started || !rl_start_thread(discover, NULL);
	wanted = started;
	pthread_cond_broadcast(&changed);
	while (wanted)
		pthread_cond_wait(&changed, &lock);
	pthread_mutex_unlock(&lock);
}
