// Package onehost tests the embedded provider's shared memory between two processes: when a
// connection gets it, when it stays on TCP, and that its end looks the same either way.
package onehost
