//go:build cgo && linux

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/epoll.h>

#include "_cgo_export.h"
#include "library.h"

static void *watch(void *epoll)
{
	struct epoll_event event;

	pthread_setname_np(pthread_self(), "rdmaloop-watch");
	for (;;) {
		if (epoll_wait((intptr_t)epoll, &event, 1, -1) > 0)
			rdmaloopWatcherWoke();
		else if (errno != EINTR)
			return NULL;
	}
}

int rl_start_watcher(int epoll) { return rl_start_thread(watch, (void *)(intptr_t)epoll); }
