package main

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// memory is a mapping of the program's own, which the loop's devices can reach. No peer has a right to it:
// a call opens just what it offers, until it is over.
type memory struct {
	bytes  []byte
	region *qpactor.Region
}

func mapMemory(l *loop.Loop, size int) (*memory, error) {
	bytes, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
	}
	region, err := qpactor.Register(bytes, 0, l)
	if err != nil {
		return nil, errors.Join(err, syscall.Munmap(bytes))
	}
	return &memory{bytes, region}, nil
}

// extent is a range of a memory.
type extent struct{ offset, length int }

func (m *memory) at(e extent) []byte { return m.bytes[e.offset:][:e.length] }

func (m *memory) buffer(e extent) qpactor.Buffer { return m.region.Buffer(e.offset, e.length) }

// Close unmaps the bytes once the device has let go of them.
func (m *memory) Close() error {
	if err := m.region.Close(); err != nil {
		return err
	}
	<-m.region.Done()
	return syscall.Munmap(m.bytes)
}
