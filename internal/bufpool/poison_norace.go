//go:build !race

package bufpool

// Poison does nothing outside race builds.
func Poison([]byte) {}
