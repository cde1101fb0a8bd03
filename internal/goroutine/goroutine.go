// Package goroutine identifies the calling goroutine. That is how a send is recognised as a
// handler's own reply, and how a wait is found to be running on the reactor itself.
package goroutine

// ID identifies a goroutine. It is never zero, and may be reused once its goroutine has ended.
type ID uint64
