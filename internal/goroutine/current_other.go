//go:build !gc || !(amd64 || arm64)

package goroutine

import "runtime"

// Current returns the caller's ID: the number that heads its stack trace.
func Current() (id ID) {
	var trace [32]byte
	for _, digit := range trace[len("goroutine "):runtime.Stack(trace[:], false)] {
		if digit < '0' || digit > '9' {
			break
		}
		id = 10*id + ID(digit-'0')
	}
	return id
}
