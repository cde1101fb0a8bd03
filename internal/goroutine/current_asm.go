//go:build gc && (amd64 || arm64)

package goroutine

// Current returns the calling goroutine's ID. Here that is the address of the runtime's g
// structure, which is only compared and never dereferenced.
func Current() ID
