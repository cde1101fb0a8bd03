package netns

import (
	"cmp"
	"os"

	"golang.org/x/sys/unix"
)

// enter moves the calling thread into a namespace.
func enter(namespace *os.File) error {
	raw, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = unix.Setns(int(fd), unix.CLONE_NEWNET) })
	return cmp.Or(closed, err)
}

func isFirstThread() bool { return unix.Gettid() == unix.Getpid() }
