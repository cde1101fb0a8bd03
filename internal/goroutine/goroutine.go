// Package goroutine tells the calling goroutine from others. It is how a send
// is known to be a handler's own reply, and a wait to be on the reactor itself.
package goroutine

// ID is never zero. It may be reused once its goroutine has ended.
type ID uint64
