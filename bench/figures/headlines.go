package main

// device is one of the software devices on which figures.sh measures. The embedded provider counts
// as two, one for each way in which it carries a connection.
type device struct {
	// name is that of its file in measuredDir, and of its section in each page.
	name string
	// title heads its rows in the chart.
	title     string
	headlines []headline
}

// headline chooses a row for the performance page and the chart, and describes it to a user.
type headline struct {
	part, row string
	// load and baseline may have Markdown's backquotes.
	load, baseline string
}

// The headlines compare like with like. They include losses as well as wins.
var devices = []device{
	{name: "shared", title: "No device: shared memory on one host (not RDMA)", headlines: []headline{
		{part: "c", row: "request-rdmanet", load: "A request over `rdmanet`", baseline: "the faster socket"},
		{part: "rpc", row: "call", load: "An `rpc` call", baseline: "the faster socket"},
		{part: "rpc", row: "call-events", load: "The same with `PollEvents`", baseline: "the faster socket"},
		{part: "c", row: "request", load: "A request via a channel", baseline: "the faster socket"},
		{part: "c", row: "rtt-pool", load: "A round trip between callbacks", baseline: "gnet"},
		{part: "ucx", row: "ucx", load: "The same, `Inline` and `PollBusy`", baseline: "UCX"},
		{part: "c", row: "rate-pool", load: "Echoes on 64 connections", baseline: "gnet"},
		{part: "rpc", row: "rate", load: "`rpc` calls from 64 goroutines", baseline: "grpc-go"},
		{part: "c", row: "grpc", load: "gRPC calls over `rdmanet`", baseline: "TCP"},
		{part: "bulk", row: "send-1m", load: "Messages of 1 MiB", baseline: "TCP"},
		{part: "bulk", row: "read-1m", load: "READs of 1 MiB", baseline: "TCP"},
	}},
	{name: "tcp", title: "No device: over TCP", headlines: []headline{
		{part: "tcp", row: "request-rdmanet", load: "A request over `rdmanet`", baseline: "`net.Conn`"},
		{part: "tcp", row: "rate-pool", load: "Echoes on 64 connections", baseline: "gnet"},
		{part: "tcp", row: "send-1m", load: "Messages of 1 MiB", baseline: "`net.Conn`"},
		{part: "tcp", row: "read-1m", load: "READs of 1 MiB", baseline: "`net.Conn`"},
	}},
	{name: "kernel", title: "Soft-RoCE, in an emulated guest", headlines: []headline{
		{part: "b", row: "rtt-pool", load: "A round trip to a raw server", baseline: "C"},
		{part: "b", row: "rate-pool", load: "Raw echoes on 64 connections", baseline: "C"},
		{part: "bulk-kernel", row: "read-1m", load: "READs of 1 MiB", baseline: "UCX"},
	}},
	{name: "null", title: "A null device, which completes work at once", headlines: []headline{
		{part: "a", row: "raw-64x8", load: "A raw `Inline` echo", baseline: "C"},
		{part: "a", row: "binding-64x8", load: "A raw `Inline` echo", baseline: "a thin cgo binding"},
	}},
}
