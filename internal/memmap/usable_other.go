//go:build !linux

package memmap

// DeviceCanWrite reports true, since it cannot tell.
func DeviceCanWrite([]byte) (bool, error) { return true, nil }
