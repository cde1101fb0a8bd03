// Package rdmacore implements package provider over librdmacm and libibverbs.
//
// It opens both libraries at run time and declares the few structs it needs
// itself, so it builds without RDMA headers and starts on any machine.
package rdmacore

import (
	"os"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const (
	verbsLibrary = "libibverbs.so.1"
	cmLibrary    = "librdmacm.so.1"

	sysfsDevices = "/sys/class/infiniband"

	// orSoft ends the remedy for a device that cannot be used.
	orSoft = "; or, to run without the device, set RDMALOOP_PROVIDER=soft"
)

// Open loads the libraries, once per process. A failure may be retried. It
// succeeds on a machine that has the libraries but no device.
func Open() (provider.Provider, error) { return open() }

// Library is a shared library that Open needs.
type Library struct {
	// Name is what the dynamic loader is asked for, and Path the file it chose.
	Name, Path string
	// Err says why the library cannot be used, and what to do about it.
	Err error
}

// Libraries tries to load each library and reports the outcome.
func Libraries() []Library { return libraries() }

// KernelDevices names the RDMA devices that the kernel has, usable or not. It
// loads no library and works in every build.
func KernelDevices() []string { return dirNames(sysfsDevices) }

// dirNames lists a directory in order. One that cannot be read is empty.
func dirNames(dir string) []string {
	entries, _ := os.ReadDir(dir)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}
