// Event channels, and the events that wait in them.
#include <unistd.h>

#include "cm.h"

struct channel {
	struct rdma_event_channel cm;
	struct event_queue events;
};

struct event_queue *events_of(struct rdma_event_channel *channel)
{
	return &((struct channel *)channel)->events;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct channel *channel = zeroed(sizeof *channel);

	channel->cm.fd = open_events(&channel->events);
	return channel->cm.fd < 0 ? NULL : &channel->cm;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel) { close(channel->fd); }

// announce queues an event. The caller may add to it for as long as it holds the lock.
struct event *announce(struct id *id, enum rdma_cm_event_type type, int status)
{
	struct event *event = zeroed(sizeof *event);

	event->cm = (struct rdma_cm_event){.id = &id->cm, .event = type, .status = status};
	push_event(events_of(id->cm.channel), event);
	return event;
}

// is_for holds for an id's own events, and for the requests to a listener.
static bool is_for(const void *item, const void *id)
{
	const struct event *event = item;

	return event->cm.id == id || event->cm.listen_id == id;
}

struct queue take_unfetched(struct id *id) { return take(&events_of(id->cm.channel)->queue, is_for, id); }
