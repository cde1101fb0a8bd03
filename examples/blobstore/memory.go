package main

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// memory is a mapping that the program has made itself, and has registered with a loop's devices.
// The registration gives peers no rights. A call opens only the part that it offers, and only until
// the call is over.
type memory struct {
	bytes  []byte
	region *qpactor.Region
}

func mapMemory(l *loop.Loop, size int) (*memory, error) {
	bytes, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	const noRemoteRights = 0
	region, err := qpactor.Register(bytes, noRemoteRights, l)
	if err != nil {
		return nil, errors.Join(err, syscall.Munmap(bytes))
	}
	return &memory{bytes: bytes, region: region}, nil
}

// extent is a range of bytes in a memory.
type extent struct{ offset, length int }

func (e extent) end() int { return e.offset + e.length }

// at returns an extent for the program to read or write.
func (m *memory) at(e extent) []byte { return m.bytes[e.offset:e.end()] }

// buffer returns an extent for a device to read or write.
func (m *memory) buffer(e extent) qpactor.Buffer { return m.region.Buffer(e.offset, e.length) }

// Close waits until no device can reach the bytes any more, and then unmaps them.
func (m *memory) Close() error {
	if err := m.region.Close(); err != nil {
		return err
	}
	<-m.region.Done()
	return syscall.Munmap(m.bytes)
}
