package netns

import (
	"os"

	"golang.org/x/sys/unix"
)

// enter moves the calling thread into a namespace.
func enter(namespace *os.File) error {
	raw, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	var setnsErr error
	err = raw.Control(func(fd uintptr) { setnsErr = unix.Setns(int(fd), unix.CLONE_NEWNET) })
	if err != nil {
		return err // The namespace has been closed.
	}
	return setnsErr
}

// isMainThread reports whether the caller runs on the thread that the process started with.
func isMainThread() bool { return unix.Gettid() == unix.Getpid() }
