// Package verbs is a typed and safe form of the RDMA verbs: devices,
// protection domains, registered memory, completion queues, queue pairs, work
// requests and completions. Package cmevents connects its queue pairs by IP
// address, and packages loop and qpactor drive both for you.
//
// Start with [Open]. The rules below hold for every provider.
//
//   - Any goroutine may call any method at any time.
//   - A closed object fails with [net.ErrClosed], and closing it again does
//     nothing. Closing an object that others depend on fails with
//     [syscall.EBUSY] and leaves it usable. Close QPs first; then AHs, SRQs,
//     MRs and CQs; then completion channels and PDs.
//   - What a device cannot do fails with [errors.ErrUnsupported]. Ask its
//     [Capabilities] first. A number beyond its limits gives a [*LimitError].
//   - Events are acknowledged for you.
//   - Posting, polling, arming and the Next methods never block, and in steady
//     state allocate nothing. Other calls may enter the kernel and take long.
//   - Numbers are in host byte order.
package verbs
