// Package base has the verbs objects that the embedded provider's two transports share: the
// device's bookkeeping, PDs, address handles, CQs, SRQs, and the queues and states of a QP. It
// moves no bytes.
//
// Start with qp.go. Packages rc and ud each embed a [QP]: they take requests from its queues, carry
// them out, and complete them through it. qp_send.go and qp_receive.go are those two queues, and
// cq.go is where a poll makes the engine read the sockets.
//
// Locks are taken in this order: the connection manager's, an engine's serving lock, a QP's, an
// SRQ's or a CQ's, and last a completion channel's or the device's.
package base
