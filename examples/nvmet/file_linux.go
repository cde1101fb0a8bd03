package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// getGeneration is the ioctl FS_IOC_GETVERSION, which differs from FS_IOC_GETFLAGS only in its
// group.
const getGeneration = unix.FS_IOC_GETFLAGS&^('f'<<8) | 'v'<<8

// newFileNamespace maps a whole file. With a size of 0, the file must exist. With any other size, a
// file that is missing or empty is given that size, and any other file must already have it.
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

// identityOf returns a string that tells the file from every other file, even from a copy of it,
// and that stays the same through restarts. The file holds nothing but the host's blocks, so the
// string has to come from the file system. A change to its format would change every disk's UUID.
func identityOf(file *os.File) (string, error) {
	fd := int(file.Fd())
	var info unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &info); err != nil {
		return "", err
	}
	// The inode's generation tells apart files that two machines made in the same instant. It stays
	// 0 on a file system that keeps none.
	generation, _ := unix.IoctlGetUint32(fd, getGeneration)
	if info.Mask&unix.STATX_BTIME != 0 {
		return fmt.Sprintln(info.Ino, generation, info.Btime.Sec, info.Btime.Nsec), nil
	}
	// Files on other machines or mounts can have the same inode number. Without a birth time, the
	// machine's name and the file's path have to tell them apart.
	machine, nameErr := os.Hostname()
	path, pathErr := filepath.Abs(file.Name())
	return fmt.Sprintln(info.Ino, generation, machine, path), errors.Join(nameErr, pathErr)
}

// mapFile locks and maps a file. The namespace that it returns closes the file when it is released.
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
	inMemory := fs.Type == unix.TMPFS_MAGIC || fs.Type == unix.HUGETLBFS_MAGIC
	return &namespace{
		mem:        mem,
		writesBack: !inMemory,
		syncer:     syncer{sync: func() error { return unix.Msync(mem, unix.MS_SYNC) }},
		release:    func() error { return errors.Join(unix.Munmap(mem), file.Close()) },
	}, nil
}

// allocate gives the file all its blocks, and returns its size. If the blocks were left to be
// allocated later, a full disk would show only as a fault in the mapping.
func allocate(file *os.File, wanted int) (size int, err error) {
	info, err := file.Stat()
	if err != nil {
		return 0, err
	}
	size = int(info.Size())
	if size == 0 {
		size = wanted
	}
	switch {
	case !info.Mode().IsRegular():
		return 0, errors.New("it is not a regular file")
	case wanted != 0 && size != wanted:
		return 0, fmt.Errorf("it has %d bytes, not %d; leave out -size to serve it as it is", size, wanted)
	case size == 0 || size%blockSize != 0:
		return 0, fmt.Errorf("it has %d bytes, and needs one or more whole blocks of %d", size, blockSize)
	}
	err = unix.Fallocate(int(file.Fd()), 0, 0, int64(size))
	if errors.Is(err, errors.ErrUnsupported) {
		err = file.Truncate(int64(size))
	}
	if err != nil {
		// Give back the blocks that a new file did get, which would otherwise keep the disk full.
		undoErr := file.Truncate(info.Size())
		return 0, fmt.Errorf("allocate %d bytes: %w", size, errors.Join(err, undoErr))
	}
	return size, syncName(file)
}

// syncName makes the file's entry in its folder durable. A sync of the file alone does not do that.
func syncName(file *os.File) error {
	folder, err := os.Open(filepath.Dir(file.Name()))
	if err != nil {
		return err
	}
	fileErr := file.Sync()
	folderErr := folder.Sync()
	return errors.Join(fileErr, folderErr, folder.Close())
}
