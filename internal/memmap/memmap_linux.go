package memmap

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

const mapsFile = "/proc/self/maps"

// Mapping is a run of pages that are mapped alike, from Start up to End.
type Mapping struct {
	Start, End                 uintptr
	Readable, Writable, Shared bool
	// File means that a file backs the pages. That includes anonymous shared memory, which the
	// kernel keeps in a file with no name.
	File bool
}

// Overlapping returns the mappings that hold any part of mem, in the order of their addresses.
//
// From Linux 6.11 on it asks the kernel for just those mappings. On an older kernel it must also
// read past every mapping at a lower address, which is slow if there are many.
func Overlapping(mem []byte) ([]Mapping, error) {
	start := uintptr(unsafe.Pointer(unsafe.SliceData(mem)))
	end := start + uintptr(len(mem))
	// An os.File would cost more system calls than the query does.
	fd, err := unix.Open(mapsFile, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: mapsFile, Err: err}
	}
	if found, err := query(fd, start, end); err == nil {
		return found, unix.Close(fd)
	}
	text := os.NewFile(uintptr(fd), mapsFile)
	defer text.Close()
	return scan(text, start, end)
}

// procmapQuery is the kernel's struct procmap_query, up to the last field that is needed here.
type procmapQuery struct {
	size, queryFlags, queryAddr uint64
	start, end, flags           uint64
	_, _, inode                 uint64
}

// These are the ioctl PROCMAP_QUERY and its flags.
const (
	queryRequest        = 0xc0686611
	queryReadable       = 0x01
	queryWritable       = 0x02
	queryShared         = 0x08
	queryCoveringOrNext = 0x10
)

// query finds the mappings from start to end with PROCMAP_QUERY. It fails on a kernel without it.
func query(fd int, start, end uintptr) (found []Mapping, err error) {
	for start < end {
		q := procmapQuery{queryFlags: queryCoveringOrNext, queryAddr: uint64(start)}
		q.size = uint64(unsafe.Sizeof(q))
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), queryRequest, uintptr(unsafe.Pointer(&q)))
		if errno == unix.ENOENT {
			break // Nothing is mapped at start or above it.
		}
		if errno != 0 {
			return nil, errno
		}
		if uintptr(q.start) >= end {
			break
		}
		found = append(found, Mapping{
			Start:    uintptr(q.start),
			End:      uintptr(q.end),
			Readable: q.flags&queryReadable != 0,
			Writable: q.flags&queryWritable != 0,
			Shared:   q.flags&queryShared != 0,
			File:     q.inode != 0,
		})
		start = uintptr(q.end)
	}
	return found, nil
}

// scan finds the mappings from start to end in the text of the maps file.
func scan(text io.Reader, start, end uintptr) (found []Mapping, err error) {
	lines := bufio.NewScanner(text)
	for start < end && lines.Scan() {
		m, err := parse(lines.Text())
		if err != nil {
			return nil, fmt.Errorf("read %s: %w", mapsFile, err)
		}
		if m.Start >= end {
			break
		}
		if m.End > start {
			found = append(found, m)
			start = m.End
		}
	}
	return found, lines.Err()
}

// parse decodes a line of the maps file, such as "7f00-7f80 rw-s 00000000 00:01 42 /some/file".
func parse(line string) (Mapping, error) {
	span, rest, _ := strings.Cut(line, " ")
	from, to, _ := strings.Cut(span, "-")
	start, startErr := strconv.ParseUint(from, 16, 64)
	end, endErr := strconv.ParseUint(to, 16, 64)
	if errors.Join(startErr, endErr) != nil || len(rest) < len("rwxs") {
		return Mapping{}, fmt.Errorf("%q describes no mapping", line)
	}
	return Mapping{
		Start:    uintptr(start),
		End:      uintptr(end),
		Readable: rest[0] == 'r',
		Writable: rest[1] == 'w',
		Shared:   rest[3] == 's',
		File:     strings.Contains(rest, "/"),
	}, nil
}

// WritesBack reports whether the kernel writes changes in the mapping back to a file on storage. It
// reports false for a file that has been deleted, or that this process cannot find.
func (m Mapping) WritesBack() bool {
	if !m.File || !m.Shared || !m.Writable {
		return false
	}
	var fs unix.Statfs_t
	path, err := os.Readlink(fmt.Sprintf("/proc/self/map_files/%x-%x", m.Start, m.End))
	if err != nil || unix.Statfs(path, &fs) != nil {
		return false
	}
	kind := uint32(fs.Type)
	livesInMemory := kind == unix.TMPFS_MAGIC || kind == unix.HUGETLBFS_MAGIC || kind == unix.RAMFS_MAGIC
	return !livesInMemory
}
