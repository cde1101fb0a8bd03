// Package reassembly puts managed messages together from their frames, within one memory limit for
// a whole loop.
//
// A peer can announce a huge message and then send little of it, and many peers can each stop
// halfway through one. The rules below keep such peers from using up the memory or blocking others.
//
// # Turns
//
// A large message may arrive in full only in its turn. A turn sets the message's whole size aside,
// so a message that has one can always finish. Its memory counts until the handler is done with it.
// Before its first turn, a large message holds at most twice the bytes that have arrived. (This
// turn has nothing to do with the reactor's.)
//
// # Lines
//
// A message that does not fit waits in a line, first come, first served. Each size class has its
// own line, so that small messages do not wait behind huge ones. A line that has no message under
// way may start one even beyond the limit. So no size starves, and no message is too large.
//
// There are three groups of such lines:
//
//   - The prompt lines are for ordinary senders. They may use the whole limit.
//   - The slow lines are for messages whose senders have been found slow. Their turns together may
//     use half of the limit.
//   - The held-back lines are for connections that deliver nothing, because they are paused or wait
//     for their own replies to leave. Such a connection frees no memory, and what it waits for may
//     itself need a turn. So it gets a turn only while the memory in use stays within half of the
//     limit.
//
// # Slow senders
//
// While memory is scarce, a sender must send each quarter of its message within [SlowAfter]. If it
// does not, its message goes on in a slow line. If there is no room in that line, or if the sender
// has sent nothing, the message is parked: it loses its turn, keeps only the memory for what has
// arrived or is in flight, and must ask for another turn.
//
// Once parked messages hold over half of the limit, only the slow lines may go beyond the limit. A
// slow sender that then blocks others, and sends next to nothing for [StuckAfter], is evicted: its
// connection must end.
//
// # Advances
//
// Asking for a turn costs the sender a round trip. An advance saves that by letting it send some
// bytes of its later messages without asking. All advances share a quarter of the limit.
//
// # Where to start
//
// A connection keeps a [Message], which holds its [Account] (account.go). [Budget] decides who gets
// a turn (budget.go and line.go) and judges senders (pace.go). [Ledger] adds the memory itself
// (ledger.go), which for large messages comes from reusable mappings (spares.go).
//
// Only the reactor may call this package. The exceptions are [Ledger.Used], [Ledger.Waits], and
// putting back the buffer that [Ledger.End] returned.
package reassembly
