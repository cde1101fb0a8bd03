// Package netns carries a thread's network namespace to other goroutines. A caller that has locked
// its thread and entered a namespace expects its sockets to be made there, as package net makes
// them. That must hold even when the library makes them in the background.
package netns

import (
	"fmt"
	"os"
	"runtime"
)

const threadNamespacePath = "/proc/thread-self/ns/net"

// Namespace is a network namespace. A nil *Namespace is valid, and stands for the namespace that
// ordinary goroutines are in.
type Namespace struct{ file *os.File }

// OfCaller returns the calling thread's namespace, which the caller must close. It returns nil if
// that is the namespace of ordinary goroutines, or if /proc cannot tell.
func OfCaller() (*Namespace, error) {
	callers, err := os.Stat(threadNamespacePath)
	if err != nil {
		return nil, nil //nolint:nilerr // Without /proc nothing can be carried, and most callers need nothing.
	}
	if isOrdinary(callers) {
		return nil, nil
	}
	file, err := os.Open(threadNamespacePath)
	if err != nil {
		return nil, fmt.Errorf("keep the calling thread's network namespace: %w", err)
	}
	return &Namespace{file: file}, nil
}

// isOrdinary reports whether a new goroutine is in the given namespace. Comparing with /proc/self
// would not do: that shows the main thread, which may be the very thread that has moved.
func isOrdinary(namespace os.FileInfo) bool {
	same := make(chan bool)
	go func() {
		ordinary, err := os.Stat(threadNamespacePath)
		same <- err != nil || os.SameFile(namespace, ordinary)
	}()
	return <-same
}

// Do runs f in the namespace, and waits for it. Any goroutine may call it.
func (n *Namespace) Do(f func() error) error {
	if n == nil {
		return f()
	}
	result := make(chan error)
	go func() { result <- n.doOnOwnThread(f) }()
	return <-result
}

// doOnOwnThread moves the calling goroutine's thread into the namespace, and runs f. It leaves that
// thread locked, so that Go ends it with the goroutine and never runs another goroutine on it.
func (n *Namespace) doOnOwnThread(f func() error) error {
	runtime.LockOSThread()
	if isMainThread() {
		// The main thread must not move: it never ends, and /proc shows its namespace as that of
		// the process. While it is locked here, another call of Do is sure to get a different
		// thread.
		defer runtime.UnlockOSThread()
		return n.Do(f)
	}
	if err := enter(n.file); err != nil {
		return fmt.Errorf("enter the caller's network namespace, which needs CAP_SYS_ADMIN: %w", err)
	}
	return f()
}

// Close lets go of the namespace. Later calls of Do fail.
func (n *Namespace) Close() {
	if n != nil {
		_ = n.file.Close() // It was only read.
	}
}
