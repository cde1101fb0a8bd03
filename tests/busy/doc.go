// Package busy tries large messages in a process whose one P is taken by goroutines that compute. A goroutine
// that parks or yields there waits for a whole round of their time slices, so the tests count such rounds.
package busy
