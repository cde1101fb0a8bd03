// Package queues keeps the accounts of one loop's queues. A Set has a Device for each RDMA device
// in use, with a PD, buffer pools, CQs and SRQs, and a Link for each QP. The package turns
// completions into calls on a link's owner, and gathers work requests into one batch for each
// device.
//
// It has no goroutine of its own. Its Host, the reactor, calls it. A method that is marked "reactor
// only" touches state that has no lock. One that is marked "slow" may block, and belongs on a lane,
// which is a queue of calls that run off the reactor.
//
// A batch is all the work requests that have yet to be posted to one device. A chain is those of
// its requests that are for one queue. The turn is the right to act as the reactor, and a callback
// that blocks can cost its goroutine the turn.
//
// # The path of one message
//
//  1. poll.go: Set.Poll fetches completions, and Set.Route gives each to its link's owner.
//  2. link_send.go: Link.AddInline writes the reply into the device's batch.
//  3. link_recv.go: Link.Repost adds the message's receive to the same batch.
//  4. post.go: Set.Submit, or the next Set.Poll, posts the batch.
//  5. link_sent.go: a later completion frees the reply's slot in the send queue.
//
// # The other files
//
//   - set.go, device*.go and traits.go: the Set, and the life of a Device.
//   - batch.go, receives.go, numbers.go and prefetch.go: the ids and tables on the message's path.
//   - cq.go, channel.go and async.go: CQs, and the descriptors that announce their events.
//   - link*.go: a QP, from its making to its drain. spare.go makes QPs ahead of their requests.
//   - srq*.go: shared receive queues.
//   - buffers.go: buffers for sends, and the wait for a pool to grow.
package queues
