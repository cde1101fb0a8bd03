//go:build !gc || !(amd64 || arm64)

package goroutine

import "runtime"

// Current returns the calling goroutine's ID. Here that is the number in the first line of its
// stack trace, as in "goroutine 17 [running]:".
func Current() (id ID) {
	var trace [32]byte
	length := runtime.Stack(trace[:], false)
	for _, digit := range trace[len("goroutine "):length] {
		if digit < '0' || digit > '9' {
			break
		}
		id = 10*id + ID(digit-'0')
	}
	return id
}
