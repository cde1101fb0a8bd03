// Package rpc sends requests and replies over [qpactor] connections. It moves bytes, and leaves
// the choice of codec to you.
//
//	server.Handle(opGet, func(ctx context.Context, call *rpc.Call) {
//		call.Reply(lookUp(call.Body))
//	})
//	reply, err := client.Call(ctx, opGet, key)
//
// A [Client] makes many calls at once, redials, and fails over between servers or spreads its calls
// over them. A [Server] runs many handlers at once, and they may block. Together they promise that:
//
//   - Every call gets exactly one result, on time, and never the reply to another call.
//   - A request is executed at most once. After a failure, [MayHaveRun] says whether it may have
//     been executed.
//   - Deadlines and cancellation reach the handler's context.
//   - Requests and bytes in flight are bounded, for each client and for the whole server.
//   - A server reaches only the memory that its calls offer, and only until the offer is returned.
//
// A client's use of one server is a [Session]. It has a main connection, and gets a second
// connection for bulk data, which means a message or an offer above 64 KiB. An offer is memory that
// the caller lends in a [Request], and that the handler reads or writes by RDMA. In either form,
// bulk data does not hold up small calls, and the offers of different calls take turns. With
// ClientConfig.Rails they are striped over several devices, and the session outlives the loss of
// one.
//
// Any goroutine may call any method. In a callback of an Inline loop, which this package calls an
// inline callback, the methods that would wait return an error instead. Any other callback may
// wait, because neither clients nor servers need a worker of the loop.
//
// In the source, a call starts in client_call.go and reaches the server in server_conn.go. Files
// whose names begin with neither "client" nor "server" are shared by both.
package rpc
