// Package netns carries a thread's network namespace to other goroutines. A
// caller that has locked its thread and entered a namespace expects its sockets
// there, as with package net, also when the library makes them in the background.
package netns

import (
	"fmt"
	"os"
	"runtime"
)

const ownNamespace = "/proc/thread-self/ns/net"

// Namespace is a network namespace. Nil stands for the one that ordinary goroutines are in.
type Namespace struct{ file *os.File }

// OfCaller returns the calling thread's namespace, which must be closed. It is nil for an
// ordinary goroutine, and where /proc does not tell.
func OfCaller() (*Namespace, error) {
	own, err := os.Stat(ownNamespace)
	if err != nil {
		return nil, nil //nolint:nilerr // Without /proc nothing can be carried, and most callers need nothing.
	}
	// The process's own entry would not do, since it may be the first thread that has moved.
	isUsual := make(chan bool)
	go func() {
		usual, err := os.Stat(ownNamespace)
		isUsual <- err != nil || os.SameFile(own, usual)
	}()
	if <-isUsual {
		return nil, nil
	}
	file, err := os.Open(ownNamespace)
	if err != nil {
		return nil, fmt.Errorf("keep the calling thread's network namespace: %w", err)
	}
	return &Namespace{file}, nil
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

// doOnOwnThread keeps the thread that it moves locked, so that the thread ends with the calling goroutine.
func (n *Namespace) doOnOwnThread(f func() error) error {
	runtime.LockOSThread()
	if isFirstThread() {
		// That thread never ends, and /proc shows its namespace as the process's. Holding it makes Do take another.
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
