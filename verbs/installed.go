package verbs

import "github.com/rdmaloop/rdmaloop/internal/provider/rdmacore"

// Installation describes the libraries and devices that this machine has for the provider
// [RDMACore].
type Installation struct {
	// Libraries are the shared libraries that the provider needs.
	Libraries []Library
	// KernelDevices names the kernel's RDMA devices, usable or not.
	KernelDevices []string
	// WithoutRC names the kernel's devices that have no RC connections, such as EFA and usNIC
	// devices. [Auto] ignores them.
	WithoutRC []string
}

// Library is a shared library that is loaded at run time.
type Library struct {
	// Name is what the dynamic loader is asked for, and Path the file that it chose.
	Name, Path string
	// Err says why the library cannot be used, and what to do about it.
	Err error
}

func splitByRC(kernelDevices []string) (with, without []string) {
	for _, name := range kernelDevices {
		if rdmacore.LacksRC(name) {
			without = append(without, name)
		} else {
			with = append(with, name)
		}
	}
	return with, without
}

// Installed tries to load the libraries, and asks the kernel for its devices.
// It is for diagnosis, and works where [Open] fails.
func Installed() Installation {
	found := Installation{KernelDevices: rdmacore.KernelDevices()}
	_, found.WithoutRC = splitByRC(found.KernelDevices)
	for _, library := range rdmacore.Libraries() {
		found.Libraries = append(found.Libraries, Library(library))
	}
	return found
}
