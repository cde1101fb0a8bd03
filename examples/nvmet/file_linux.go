package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// newFileNamespace maps a whole file. A size other than 0 makes the file, or must be the one that it has.
func newFileNamespace(path string, size int, nqn string) (*namespace, error) {
	flags := os.O_RDWR
	if size > 0 {
		flags |= os.O_CREATE
	}
	file, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return nil, err
	}
	n, err := mapFile(file, size)
	if err != nil {
		return nil, fmt.Errorf("serve %s: %w", path, errors.Join(err, file.Close()))
	}
	n.uuid = uuidFrom([]byte(nqn))
	return n, nil
}

func mapFile(file *os.File, wanted int) (*namespace, error) {
	fd := int(file.Fd())
	if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return nil, fmt.Errorf("lock it, which fails if another target serves it: %w", err)
	}
	size, err := allocate(file, wanted)
	if err != nil {
		return nil, err
	}
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil {
		return nil, err
	}
	mem, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map it: %w", err)
	}
	return &namespace{
		mem:        mem,
		writesBack: fs.Type != unix.TMPFS_MAGIC && fs.Type != unix.HUGETLBFS_MAGIC,
		syncer:     syncer{sync: func() error { return unix.Msync(mem, unix.MS_SYNC) }},
		release:    func() error { return errors.Join(unix.Munmap(mem), file.Close()) },
	}, nil
}

// allocate gives the file all its blocks, since a full disk would otherwise show as a fault in the mapping.
func allocate(file *os.File, wanted int) (size int, err error) {
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	size = cmp.Or(int(info.Size()), wanted)
	switch {
	case !info.Mode().IsRegular():
		return 0, errors.New("it is not a regular file")
	case wanted != 0 && size != wanted:
		return 0, fmt.Errorf("it has %d bytes, not %d; leave out -size to serve it as it is", size, wanted)
	case size == 0 || size%blockSize != 0:
		return 0, fmt.Errorf("it has %d bytes, and needs one or more whole blocks of %d", size, blockSize)
	}
	if err = unix.Fallocate(int(file.Fd()), 0, 0, int64(size)); errors.Is(err, errors.ErrUnsupported) {
		err = file.Truncate(int64(size))
	}
	if err != nil {
		// What a new file did get would otherwise keep the disk full.
		return 0, fmt.Errorf("allocate %d bytes: %w", size, errors.Join(err, file.Truncate(info.Size())))
	}
	return size, syncName(file)
}

// syncName makes the file's place in its folder durable, which a sync of its data does not.
func syncName(file *os.File) error {
	folder, err := os.Open(filepath.Dir(file.Name()))
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), folder.Sync(), folder.Close())
}
