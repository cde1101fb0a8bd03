//go:build cgo && linux

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/epoll.h>

#include "_cgo_export.h"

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

int rl_start_watcher(int epoll)
{
	sigset_t all, before;
	pthread_t thread;

	// The thread inherits this mask, and so leaves the process's signals to Go.
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	int error = pthread_create(&thread, NULL, watch, (void *)(intptr_t)epoll);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error ? error : pthread_detach(thread);
}
