// Package rdmacore implements package provider over librdmacm and libibverbs.
//
// It opens both libraries at run time, and declares the few structs that it needs itself. So it
// builds without RDMA headers, and a program that has it starts on any machine.
//
// Start with stack.go, which finds the devices, and object.go, which has the lifetime rules of all
// verbs objects. The files named cm_* are the connection manager. Posting and polling are in
// post.go and datapath.c, and library.h lists the library calls. In each struct, the field raw is
// the library's own object.
package rdmacore

import (
	"os"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

const (
	verbsLibrary = "libibverbs.so.1"
	cmLibrary    = "librdmacm.so.1"

	sysfsDevices = "/sys/class/infiniband"

	// orSoft is appended to the remedy in an error about a device that cannot be used.
	orSoft = "; or, to run without the device, set RDMALOOP_PROVIDER=soft"
)

// Open loads the libraries, once per process, and returns the provider. It may be called again
// after a failure. It succeeds on a machine that has the libraries but no device.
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

// dirNames returns the sorted names in a directory, or none if the directory cannot be read.
func dirNames(dir string) []string {
	entries, _ := os.ReadDir(dir)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}
