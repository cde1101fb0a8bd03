// Memory, lists and event queues.
#include <stdio.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "imitation.h"

enum { CACHE_LINE = 64, EXIT_CRASHED = 70 };

void crash(const char *why)
{
	fprintf(stderr, "the imitated %s crashed: %s\n", nic ? nic->name : "NIC", why);
	_exit(EXIT_CRASHED);
}

void *refuse(int error)
{
	errno = error;
	return NULL;
}

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

void *zeroed(size_t size)
{
	void *memory = aligned_alloc(CACHE_LINE, round_up(size, CACHE_LINE));

	if (!memory)
		crash("out of memory");
	return memset(memory, 0, size);
}

size_t whole_pages(size_t bytes) { return round_up(bytes, getpagesize()); }

size_t power_of_two(size_t at_least)
{
	size_t power = 1;

	while (power < at_least)
		power *= 2;
	return power;
}

void push(struct queue *queue, void *item)
{
	struct link *link = item;

	link->next = NULL;
	if (queue->first)
		queue->last->next = link;
	else
		queue->first = link;
	queue->last = link;
	queue->length++;
}

void *pop(struct queue *queue)
{
	struct link *link = queue->first;

	if (link) {
		queue->first = link->next;
		queue->length--;
	}
	return link;
}

struct queue take(struct queue *queue, bool (*match)(const void *, const void *), const void *key)
{
	struct queue taken = {};

	for (int left = queue->length; left > 0; left--) {
		void *item = pop(queue);

		push(match(item, key) ? &taken : queue, item);
	}
	return taken;
}

int open_events(struct event_queue *events)
{
	events->fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	return events->fd;
}

void push_event(struct event_queue *events, void *item)
{
	push(&events->queue, item);
	eventfd_write(events->fd, 1);
}

void clear_descriptor(struct event_queue *events)
{
	eventfd_t count;

	eventfd_read(events->fd, &count);
}

void *pop_event(struct event_queue *events)
{
	void *item = pop(&events->queue);

	if (events->queue.first)
		eventfd_write(events->fd, 1);
	return item ? item : refuse(EAGAIN);
}
