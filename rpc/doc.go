// Package rpc is requests and replies over [qpactor] connections. It moves
// bytes; the codec is yours.
//
//	server.Handle(opGet, func(ctx context.Context, call *rpc.Call) { call.Reply(lookUp(call.Body)) })
//	reply, err := client.Call(ctx, opGet, key)
//
// A [Client] makes many calls at once, redials, and fails over between servers.
// A [Server] runs many handlers at once, and they may block. Together they promise:
//
//   - Every call gets exactly one result, on time, and never another's reply.
//   - A request is executed at most once, and [MayHaveRun] says whether one that failed can have been.
//   - Deadlines and cancellation reach the handler's context.
//   - Requests and bytes in flight are bounded, for each client and for the server.
//   - A server reaches only the memory that its calls offer, and only until that is returned.
//
// Bulk data goes in the message, or through memory that the caller
// offers in [Request]. Either way it does not hold up small calls.
//
// Any goroutine may call any method. In an inline callback of a loop, those that would wait give an error.
// Any other callback may wait, since neither end needs a worker of the loop.
package rpc
