package rdmaprom

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// sample is the present value of one series.
type sample struct {
	name, help string
	valueType  prometheus.ValueType
	labels     prometheus.Labels
	value      float64
}

func counter(name string, value uint64, help string) sample {
	return sample{name: name + "_total", help: help, valueType: prometheus.CounterValue, value: float64(value)}
}

func gauge[N int | int64](name string, value N, help string) sample {
	return sample{name: name, help: help, valueType: prometheus.GaugeValue, value: float64(value)}
}

func loopMetrics(s loop.Stats) []sample {
	closed := func(cause string, value uint64) sample {
		c := counter("connections_closed", value, "Connections that have ended, by cause.")
		c.labels = prometheus.Labels{"cause": cause}
		return c
	}
	return []sample{
		gauge("connections", s.Conns, "Connections that have not yet ended."),
		gauge("endpoints", s.Endpoints, "Datagram endpoints that have not yet ended."),
		counter("connections_opened", s.Opened, "Connections that opened."),
		counter("connections_refused", s.Refused, "Requests that a listener turned away."),
		counter("dials_failed", s.FailedDials, "Dials that gave an error."),
		counter("dropped_handshakes", s.DroppedHandshakes,
			"TCP clients of the embedded provider that were silent or sent no valid request."),
		counter("accept_failures", s.AcceptFailures, "Times that the embedded provider could not accept a TCP client."),
		closed("clean", s.Closed.Clean),
		closed("aborted", s.Closed.Aborted),
		closed("reset", s.Closed.Reset),
		closed("peer_dead", s.Closed.PeerDead),
		closed("stalled", s.Closed.Stalled),
		closed("idle", s.Closed.Idle),
		closed("protocol", s.Closed.Protocol),
		closed("panic", s.Closed.Panic),
		closed("device_removed", s.Closed.DeviceRemoved),
		closed("other", s.Closed.Other),
		counter("received_messages", s.MessagesReceived, "Messages and datagrams received."),
		counter("received_bytes", s.BytesReceived, "Bytes of messages and datagrams received."),
		counter("sent_messages", s.MessagesSent, "Messages and datagrams sent."),
		counter("sent_bytes", s.BytesSent, "Bytes of messages and datagrams sent."),
		counter("dropped_datagrams", s.Dropped, "Datagrams that were seen to be lost."),
		counter("cm_events", s.CMEvents, "Events from the connection manager."),
		counter("skipped_events", s.EventsSkipped, "Events not shown to a handler that was too far behind."),
		counter("panics", s.Panics, "Callbacks that panicked or called runtime.Goexit."),
		gauge("blocking_calls", s.BlockingCalls, "Calls under way that may wait for a peer in the kernel."),
		counter("blocking_shortages", s.BlockingShortages, "Such calls that found every goroutine for them taken."),
		gauge("backlog_slow_calls", s.SlowCallBacklog,
			"Calls that set up, tear down or register, and wait for their turn."),
		gauge("backlog_actors", s.Backlog, "Actors that wait for a worker."),
		gauge("busy_workers", s.BusyWorkers, "Workers that are running callbacks."),
		gauge("registered_bytes", s.RegisteredBytes, "Memory registered with devices."),
		gauge("free_buffers", s.FreeBuffers, "Registered buffers that are free."),
		gauge("used_buffers", s.BuffersInUse, "Registered buffers in use, posted receives included."),
		counter("receive_shortages", s.ReceiveShortages, "Messages copied to the heap because receives ran low."),
		counter("shared_receives_low", s.SharedReceivesLow,
			"Times that the device found a shared receive queue nearly empty."),
		counter("silent_peers_ended", s.SilentPeersEnded,
			"Connections ended early because half-arrived messages held every receive."),
		counter("send_shortages", s.SendShortages, "Times that sends waited for registered memory."),
		counter("unexpected_copy_bytes", s.UnexpectedCopyBytes,
			"Bytes of buffers and regions copied because they were not registered with the device."),
		gauge("reassembly_bytes", s.ReassemblyBytes, "Bytes set aside for messages of several frames."),
		counter("reassembly_shortages", s.ReassemblyShortages, "Times that a message waited at the reassembly limit."),
	}
}

func connMetrics(s qpactor.ConnStats) []sample {
	flag := func(name string, holds bool, help string) sample {
		g := gauge(name, 0, help)
		if holds {
			g.value = 1
		}
		return g
	}
	waiting := func(direction, cause string, isWaiting bool) sample {
		g := flag("waiting", isWaiting, "1 while that direction is held up by that cause.")
		g.labels = prometheus.Labels{"direction": direction, "cause": cause}
		return g
	}
	return []sample{
		counter("received_messages", s.MessagesReceived, "Messages received."),
		counter("received_bytes", s.BytesReceived, "Bytes of messages received."),
		counter("sent_messages", s.MessagesSent, "Messages given to the device."),
		counter("sent_bytes", s.BytesSent, "Bytes of messages given to the device."),
		gauge("queued_messages", s.Queued, "Messages and operations in the send queue."),
		gauge("queued_bytes", s.QueuedBytes, "What the send queue counts against its high-water mark."),
		gauge("in_flight_requests", s.InFlight, "Requests that the device has not completed."),
		gauge("in_flight_reads", s.Reads, "READs and atomics that have not completed."),
		gauge("transfer_window_bytes", s.TransferWindow, "Bytes of READs and WRITEs that may be in flight."),
		gauge("undelivered_messages", s.Undelivered, "Messages that wait for the handler."),
		gauge("waiting_callbacks", s.Callbacks, "Timers, funcs and results that wait to run."),
		gauge("send_credits", s.SendCredits, "Frames that the peer will take."),
		gauge("receive_credits", s.RecvCredits, "Frames that the peer may send."),
		flag("shared_memory", s.Carrier == verbs.CarrierSharedMemory, "1 while shared memory moves the bytes."),
		waiting("send", "open", s.Sending == qpactor.WaitOpen),
		waiting("send", "credits", s.Sending == qpactor.WaitCredits),
		waiting("send", "device", s.Sending == qpactor.WaitDevice),
		waiting("send", "read_depth", s.Sending == qpactor.WaitReadDepth),
		waiting("send", "memory", s.Sending == qpactor.WaitMemory),
		waiting("receive", "resume", s.Receiving == qpactor.WaitResume),
		waiting("receive", "replies", s.Receiving == qpactor.WaitReplies),
		waiting("receive", "handler", s.Receiving == qpactor.WaitHandler),
		waiting("receive", "memory", s.Receiving == qpactor.WaitMemory),
	}
}

func endpointMetrics(s qpactor.EndpointStats) []sample {
	return []sample{
		counter("received_datagrams", s.DatagramsReceived, "Datagrams received."),
		counter("received_bytes", s.BytesReceived, "Bytes of datagrams received."),
		counter("sent_datagrams", s.DatagramsSent, "Datagrams sent."),
		counter("sent_bytes", s.BytesSent, "Bytes of datagrams sent."),
		counter("dropped_datagrams", s.Dropped, "Datagrams that arrived and were not delivered."),
		counter("unsent_datagrams", s.Unsent, "Datagrams that were accepted and did not leave."),
		counter("recoveries", s.Recoveries, "Times that the QP was brought back from an error."),
		gauge("queued_datagrams", s.Queued, "Datagrams that have no result yet."),
		gauge("queued_bytes", s.QueuedBytes, "What the send queue counts against its high-water mark."),
		gauge("in_flight_datagrams", s.InFlight, "Datagrams that are with the device."),
		gauge("undelivered_datagrams", s.Undelivered, "Datagrams that wait for the handler."),
		gauge("waiting_callbacks", s.Callbacks, "Timers, funcs and results that wait to run."),
		gauge("address_handles", s.Handles, "Address handles held or being made."),
		counter("address_handles_made", s.HandlesMade, "Address handles that were ever made."),
	}
}
