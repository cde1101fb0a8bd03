// Package dispatch tests where and when callbacks run, and when their sends leave. The goroutine
// that polls a loop also runs its quick callbacks, and these tests check the promises that this
// puts at risk.
package dispatch
