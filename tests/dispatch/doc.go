// Package dispatch holds the tests of where and when callbacks run, and of when their sends leave. The goroutine that
// polls a loop also runs its quick callbacks, and these tests try the promises that this puts at risk.
package dispatch
