//go:build cgo && linux

// This file works around a bug in librdmacm 44, which sorts devices by the low 32 bits of their
// records' addresses, but merges lists by all 64 bits. If two records lie 2 GiB apart, it can drop
// a working device for good when another device comes or goes.
//
// malloc gives threads arenas that are that far apart, and Go calls from any thread. So one
// dedicated thread always lists the devices first. libibverbs keeps its records once it has made
// them, and so they all lie in that thread's arena.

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
	// If the thread cannot start, the devices are still found, by whichever thread asks for them.
	if (!started)
		started = rl_start_thread(discover, NULL) == 0;
	wanted = started;
	pthread_cond_broadcast(&changed);
	while (wanted)
		pthread_cond_wait(&changed, &lock);
	pthread_mutex_unlock(&lock);
}
