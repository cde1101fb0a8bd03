package sys

import (
	"os"

	"golang.org/x/sys/unix"
)

// Duplicate returns a second descriptor for an open file. The caller must close it.
func Duplicate(file *os.File) (*os.File, error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, err
	}
	var second int
	var dupErr error
	duplicate := func(fd uintptr) { second, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) }
	if err := raw.Control(duplicate); err != nil {
		return nil, err
	}
	if dupErr != nil {
		return nil, dupErr
	}
	return os.NewFile(uintptr(second), file.Name()), nil
}
