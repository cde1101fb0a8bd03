// Package verbs is a typed and safe form of the RDMA verbs: devices, protection domains, registered
// memory, completion queues, queue pairs, work requests and completions. Package cmevents connects
// its queue pairs by IP address, and packages loop and qpactor drive the verbs and the connection
// manager for you.
//
// Start with [Open], which gives a [Provider] and through it a [Device]. A device makes [PD]s and
// [CQ]s, and a PD makes [MR]s, [QP]s, [SRQ]s and [AH]s. These rules hold for every provider:
//
//   - Any goroutine may call any method at any time.
//   - A closed object fails with [net.ErrClosed], and closing it again does
//     nothing. Closing an object that others depend on fails with
//     [syscall.EBUSY] and leaves it usable. Close QPs first; then AHs, SRQs,
//     MRs and CQs; then completion channels and PDs.
//   - An operation that the device lacks fails with [errors.ErrUnsupported], so
//     check its [Capabilities] first. A number beyond the device's limits gives a
//     [*LimitError].
//   - Events are acknowledged for you.
//   - Posting, polling, arming and the Next methods never block, and in steady
//     state allocate nothing. Other calls may enter the kernel and take long.
//   - Numbers are in host byte order.
package verbs
