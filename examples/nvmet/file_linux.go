package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// getGeneration is the ioctl FS_IOC_GETVERSION, which differs from FS_IOC_GETFLAGS only in its group.
const getGeneration = unix.FS_IOC_GETFLAGS&^('f'<<8) | 'v'<<8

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
	identity, err := identityOf(file)
	if err != nil {
		return nil, fmt.Errorf("identify %s: %w", path, errors.Join(err, n.close()))
	}
	n.uuid = uuidFrom([]byte(nqn + " " + identity))
	return n, nil
}

// identityOf returns what tells the file from every other, a copy too, and lasts through restarts.
// The file holds only the host's blocks, so that has to come from the file system.
func identityOf(file *os.File) (string, error) {
	fd := int(file.Fd())
	var info unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &info); err != nil {
		return "", err
	}
	// The generation tells apart files that two machines made in the same instant. It is 0 where there is none.
	generation, _ := unix.IoctlGetUint32(fd, getGeneration)
	if info.Mask&unix.STATX_BTIME != 0 {
		return fmt.Sprintln(info.Ino, generation, info.Btime.Sec, info.Btime.Nsec), nil
	}
	// With no birth time, files on other machines or mounts can have the same inode.
	machine, nameErr := os.Hostname()
	path, pathErr := filepath.Abs(file.Name())
	return fmt.Sprintln(info.Ino, generation, machine, path), errors.Join(nameErr, pathErr)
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
