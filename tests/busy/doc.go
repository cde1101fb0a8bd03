// Package busy tests large messages in a process whose one P is taken by goroutines that compute. A
// goroutine that parks or yields there waits until each of them has had a time slice, so the tests
// count such rounds rather than time.
package busy
