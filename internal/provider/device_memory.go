package provider

import "os"

// DeviceMemory is memory of another device, such as a GPU, which the CPU must never touch.
type DeviceMemory struct {
	// Dmabuf is the buffer that holds the memory, or nil if the memory is named by its address.
	Dmabuf *os.File
	// Start is the first byte's offset in Dmabuf, or else its virtual address.
	Start  uint64
	Length int
}

// DeviceRegistrar is a PD that can register [DeviceMemory]. Every PD of a device with CapPinsMemory
// is one, though its driver may refuse the call.
type DeviceRegistrar interface {
	// RegisterDevice registers memory, which the caller keeps allocated until the MR is closed. The
	// MR must not take receives, nor answers on a QP that signals all sends, since a device with
	// QuirkPollWritesBuffers would copy small ones with the CPU.
	RegisterDevice(mem DeviceMemory, access Access) (MR, error)
}
