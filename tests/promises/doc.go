// Package promises holds the tests that try each promise of docs/reliability.md
// on every kind of actor: managed and raw connections, UD endpoints and multicast
// endpoints, with callbacks on workers and inline. They use only the public API.
package promises
