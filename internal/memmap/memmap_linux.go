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
	// File is also set for shared memory, which the kernel keeps in a file with no name.
	File bool
}

// Overlapping returns the mappings that hold any of mem, in order. From Linux 6.11
// on its cost depends only on their number. Before that it reads past all that lie below them.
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

// These are PROCMAP_QUERY and its flags.
const (
	queryRequest        = 0xc0686611
	queryReadable       = 0x01
	queryWritable       = 0x02
	queryShared         = 0x08
	queryCoveringOrNext = 0x10
)

func query(fd int, start, end uintptr) (found []Mapping, err error) {
	for start < end {
		q := procmapQuery{queryFlags: queryCoveringOrNext, queryAddr: uint64(start)}
		q.size = uint64(unsafe.Sizeof(q))
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), queryRequest, uintptr(unsafe.Pointer(&q)))
		if errno != 0 && errno != unix.ENOENT {
			return nil, errno
		}
		if errno == unix.ENOENT || uintptr(q.start) >= end {
			break
		}
		found = append(found, Mapping{
			Start: uintptr(q.start), End: uintptr(q.end), File: q.inode != 0,
			Readable: q.flags&queryReadable != 0, Writable: q.flags&queryWritable != 0, Shared: q.flags&queryShared != 0,
		})
		start = uintptr(q.end)
	}
	return found, nil
}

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
			found, start = append(found, m), m.End
		}
	}
	return found, lines.Err()
}

func parse(line string) (Mapping, error) {
	span, rest, _ := strings.Cut(line, " ")
	from, to, _ := strings.Cut(span, "-")
	start, startErr := strconv.ParseUint(from, 16, 64)
	end, endErr := strconv.ParseUint(to, 16, 64)
	if errors.Join(startErr, endErr) != nil || len(rest) < len("rwxs") {
		return Mapping{}, fmt.Errorf("%q describes no mapping", line)
	}
	return Mapping{
		Start: uintptr(start), End: uintptr(end), File: strings.Contains(rest, "/"),
		Readable: rest[0] == 'r', Writable: rest[1] == 'w', Shared: rest[3] == 's',
	}, nil
}

// WritesBack reports whether the kernel copies changes to the mapping to a file's storage.
// It is false for a file that has been deleted, or that this process cannot find.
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
	return kind != unix.TMPFS_MAGIC && kind != unix.HUGETLBFS_MAGIC && kind != unix.RAMFS_MAGIC
}
