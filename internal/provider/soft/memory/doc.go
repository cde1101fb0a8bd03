// Package memory is how the embedded provider reaches its user's memory, and where it keeps bytes
// on their way.
//
// Start with keys.go: a [Domain] turns a key and an address into bytes, once it has checked bounds
// and rights. buffers.go is a request's scatter or gather list, and fault.go survives pages that
// vanish. blocks.go serves a peer's list of blocks. A [Burst] collects the bytes of one write, and
// a [Spool] holds bytes that must wait.
package memory
