package qpactor

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/sys"
	"github.com/rdmaloop/rdmaloop/internal/topology"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/memory"
)

// DeviceMemory names memory of a GPU or a similar device, for [RegisterDevice]. Set Length, and
// either Addr or Dmabuf.
type DeviceMemory struct {
	// Addr is the address of the first byte, such as a pointer from cudaMalloc. The kernel needs a
	// peer memory module to pin it, such as nvidia-peermem.
	Addr uintptr
	// Length is the number of bytes.
	Length int

	// Dmabuf is a dmabuf that holds the memory, from DmabufOffset on. [os.NewFile] makes one of a
	// descriptor. It stays the caller's, who may close it once RegisterDevice has returned.
	Dmabuf       *os.File
	DmabufOffset uint64

	// PCIAddress is optional. It is the GPU's address as cudaDeviceGetPCIBusId prints it, such as
	// 0000:3B:00.0, and lets [Memory.DistanceTo] tell which NIC is nearest.
	PCIAddress string
}

// RegisterDevice makes a region of device memory for all devices of the given loops, and pins it
// when [Register] would. The caller must close the region, and keep the memory allocated until
// [Region.Done]. It does not count against the memory limit. Any goroutine may call RegisterDevice,
// which can take a moment.
//
// The CPU never touches the memory, so [Region.Bytes] and [Buffer.Bytes] return nil for it. Its
// parts can be sent, written from, read into and granted, at every size. A use that would need a
// copy fails with an error that matches [errors.ErrUnsupported], as does RegisterDevice itself on
// the embedded provider. docs/device-memory.md lists those uses.
func RegisterDevice(mem DeviceMemory, rights Rights, loops ...*loop.Loop) (*Region, error) {
	r, err := registerDevice(mem, rights, loops)
	if err != nil {
		return nil, fmt.Errorf("register %d bytes of device memory: %w", mem.Length, err)
	}
	return r, nil
}

func registerDevice(mem DeviceMemory, rights Rights, loops []*loop.Loop) (*Region, error) {
	onDevice, err := mem.open()
	if err != nil {
		return nil, err
	}
	r := &Region{size: mem.Length, onDevice: onDevice, rights: rights, origin: memory.Supplied}
	r.loops = slices.Clone(loops)
	if err := r.serveLoops(); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// deviceRange is where the bytes of a region of device memory are. It never changes.
type deviceRange struct {
	// A region from RegisterDevice owns its Dmabuf, and the region's grants borrow it.
	provider.DeviceMemory
	place topology.Place
}

// open checks the description, and takes a descriptor of its own for a dmabuf.
func (mem *DeviceMemory) open() (*deviceRange, error) {
	start := uint64(mem.Addr) + mem.DmabufOffset
	switch {
	case (mem.Addr == 0) == (mem.Dmabuf == nil):
		return nil, errs.Invalid("set either Addr or Dmabuf")
	case mem.Dmabuf == nil && mem.DmabufOffset != 0:
		return nil, errs.Invalid("DmabufOffset needs Dmabuf")
	case mem.Length <= 0 || uint64(mem.Length) > math.MaxUint64-start:
		return nil, errs.Invalid("Length must be at least 1, and the memory must end within 64 bits")
	}
	at := &deviceRange{DeviceMemory: provider.DeviceMemory{Start: start, Length: mem.Length}}
	var err error
	if mem.PCIAddress != "" {
		at.place, err = topology.System.PCI(mem.PCIAddress)
		if err != nil {
			return nil, errs.Invalid("PCIAddress: %v", err)
		}
	}
	if mem.Dmabuf == nil {
		return at, nil
	}
	// Before Linux 5.3, and for a file of another kind, the size can be given as 0.
	if info, err := mem.Dmabuf.Stat(); err == nil && info.Size() > 0 && start+uint64(mem.Length) > uint64(info.Size()) {
		return nil, errs.Invalid("from offset %d on, they do not fit a dmabuf of %d bytes", start, info.Size())
	}
	at.Dmabuf, err = sys.Duplicate(mem.Dmabuf)
	if err != nil {
		return nil, fmt.Errorf("duplicate the dmabuf's descriptor: %w", err)
	}
	return at, nil
}

// OnDevice reports whether b is part of a region from [RegisterDevice], or of a grant of such a
// part. It works even once that region is closed, and any goroutine may call it.
func (b Buffer) OnDevice() bool { return b.region != nil && b.region.onDevice != nil }

// deviceRange returns where the bytes of b are, or nil if they are in host memory.
func (b *Buffer) deviceRange() *deviceRange {
	if !b.OnDevice() {
		return nil
	}
	part := *b.region.onDevice
	part.Start += uint64(b.offset)
	part.Length = b.length
	return &part
}

// hasDeviceBytes reports whether b has any bytes that the CPU cannot reach. An empty part of device
// memory has none, and so can take any path.
func (b *Buffer) hasDeviceBytes() bool { return b.first == nil && b.length > 0 }

func anyHasDeviceBytes(parts []Buffer) bool {
	for i := range parts {
		if parts[i].hasDeviceBytes() {
			return true
		}
	}
	return false
}

// cannotCopy returns the error for a use of device memory that would need a copy. The text gives
// the reason for the copy, and the remedy.
func cannotCopy(format string, args ...any) error {
	return errs.Worded(errors.ErrUnsupported, "the CPU cannot copy device memory, and "+format, args...)
}
