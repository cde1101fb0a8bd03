package rdmaprom

import "github.com/rdmaloop/rdmaloop/rpc"

// AddRPCServer exports server's stats with the label rpc_server=name, until remove is called.
func (c *Collector) AddRPCServer(name string, server *rpc.Server) (remove func(), err error) {
	return c.servers.add(name, server.Stats)
}

// AddRPCClient exports client's stats with the label rpc_client=name, until remove is called.
func (c *Collector) AddRPCClient(name string, client *rpc.Client) (remove func(), err error) {
	return c.clients.add(name, client.Stats)
}

func serverMetrics(s rpc.ServerStats) []sample {
	return []sample{
		gauge("clients", s.Clients, "Sessions that have not ended."),
		counter("sessions", s.Sessions, "Sessions that opened."),
		counter("fallback_sessions", s.Fallbacks, "Sessions that opened on the fallback loop."),
		counter("sessions_refused", s.RefusedSessions, "Sessions that were refused, or not admitted in time."),
		counter("slices_resent", s.SlicesResent, "Slices of offers that went by another rail, after theirs was lost."),
		counter("calls", s.Calls, "Requests that started."),
		counter("calls_refused", s.Refused, "Requests turned away unstarted, by a limit or a shutdown."),
		counter("calls_expired", s.Expired, "Requests not started because their deadline had passed on the way."),
		counter("calls_canceled", s.Canceled, "Calls whose context had ended by the answer."),
		counter("calls_failed", s.Failed, "Other calls that were answered with an error."),
		counter("panics", s.Panics, "Panics in handlers and hooks."),
		gauge("calls_in_flight", s.InFlight, "Requests that have no answer yet."),
		gauge("request_bytes", s.RequestBytes, "Bytes in the unanswered requests that exceed 64 KiB."),
		gauge("reply_bytes", s.ReplyBytes, "Bytes in the answers that wait for their clients to take earlier ones."),
	}
}

func clientMetrics(s rpc.ClientStats) []sample {
	return []sample{
		gauge("connections", s.Conns, "Connections that new calls use; 0 while there is no server."),
		gauge("rails", s.Rails, "Those connections that are rails."),
		counter("connections_lost", s.ConnsLost, "Connections that failed while their session went on by its rails."),
		counter("offer_copied_bytes", s.CopiedBytes, "Bytes of offers that were copied because no key could be had."),
		counter("sessions", s.Sessions, "Times that the client got a server."),
		counter("fallback_sessions", s.Fallbacks, "Times that it got one on the fallback loop."),
		counter("dials_failed", s.FailedDials, "Dials that gave an error."),
		counter("calls", s.Calls, "Calls made."),
		counter("calls_failed", s.Failed, "Calls that gave an error."),
		counter("requests_resent", s.Resent, "Repeats of requests that had not started."),
		gauge("calls_in_flight", s.InFlight, "Requests that a server has yet to answer, cancelled ones too."),
		gauge("calls_waiting", s.Waiting,
			"Calls that wait for a connection, or for a place within the server's limits."),
	}
}
