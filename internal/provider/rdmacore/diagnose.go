//go:build cgo && linux

package rdmacore

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// explainDenial adds the remedy to an EACCES in a process that has changed its user or group. The
// kernel takes RDMA commands only with the very credentials that opened the file, and such a change
// gives each of Go's threads credentials of its own.
func explainDenial(err error) error {
	if !errors.Is(err, syscall.EACCES) || !changedUserOrGroup() {
		return err
	}
	return fmt.Errorf("%w: this process has changed its user or group, after which the kernel refuses RDMA calls "+
		"from most of its threads; start it as that user instead, or exec after the change", err)
}

// changedUserOrGroup reports whether the effective user or group differs from the one that the
// process started with.
func changedUserOrGroup() bool {
	const startingUser, startingGroup = 12, 14 // AT_EUID and AT_EGID
	auxv, _ := unix.Auxv()
	for _, entry := range auxv {
		key := entry[0]
		value := int(entry[1])
		if key == startingUser && value != unix.Geteuid() {
			return true
		}
		if key == startingGroup && value != unix.Getegid() {
			return true
		}
	}
	return false
}

// diagnose explains why the libraries found no usable device, or could not open the connection
// manager. They report ENODEV for nearly every cause, so it looks at /sys and /dev under root,
// which is "/" outside tests.
func diagnose(root string, cause error) error {
	if errors.Is(cause, syscall.EMFILE) || errors.Is(cause, syscall.ENFILE) || errors.Is(cause, syscall.ENOMEM) {
		return cause
	}
	devices := strings.Join(dirNames(filepath.Join(root, sysfsDevices)), ", ")
	if devices == "" {
		return fmt.Errorf("this machine has no RDMA device; load the adapter's driver, add a software device "+
			"(rdma link add rxe0 type rxe netdev eth0), or set RDMALOOP_PROVIDER=soft: %w", syscall.ENODEV)
	}
	explain := func(problem string, cause error) error {
		return fmt.Errorf("the kernel has %s, but %s%s: %w", devices, problem, orSoft, cause)
	}

	var nodes []string
	for _, name := range dirNames(filepath.Join(root, "/sys/class/infiniband_verbs")) {
		if strings.HasPrefix(name, "uverbs") {
			nodes = append(nodes, name)
		}
	}
	if len(nodes) == 0 {
		return explain("offers no user-space access; run modprobe ib_uverbs", syscall.ENODEV)
	}
	for _, name := range append(nodes, "rdma_cm") {
		node := "/dev/infiniband/" + name
		fd, err := unix.Open(filepath.Join(root, node), unix.O_RDWR|unix.O_CLOEXEC, 0)
		switch {
		case err == nil:
			_ = unix.Close(fd)
		case errors.Is(err, fs.ErrPermission):
			return explain("this process may not open "+node+"; give its user read and write access, "+
				"and in a container allow the device (docker run --device /dev/infiniband)", err)
		case errors.Is(err, fs.ErrNotExist):
			remedy := "in a container, pass it in (docker run --device /dev/infiniband)"
			if name == "rdma_cm" {
				remedy = "run modprobe rdma_ucm; " + remedy
			}
			return explain(node+" is missing; "+remedy, syscall.ENODEV)
		default:
			return explain(node+" cannot be opened", err)
		}
	}
	return explain("libibverbs has no driver that can use it with the connection manager; "+
		"install the user-space drivers "+
		"(Debian, Ubuntu: apt install ibverbs-providers; Fedora, RHEL: dnf install libibverbs)", cause)
}
