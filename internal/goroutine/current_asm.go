//go:build gc && (amd64 || arm64)

package goroutine

// Current returns the caller's ID: the address of the runtime's record of it, which is never followed.
func Current() ID
