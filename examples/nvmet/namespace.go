package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"syscall"

	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

const blockSize = 512

// namespace is the disk that hosts see: a mapping of memory or of a file.
type namespace struct {
	mem []byte
	// uuid tells a host that reconnects whether it has found the same data.
	uuid uuid
	// region is nil if mem is not registered.
	region *qpactor.Region
	// writesBack is set for a file on a disk. The kernel would not see what a device wrote into its pages.
	writesBack bool
	syncer     syncer
	// release frees mem and what is behind it.
	release func() error
}

func newMemoryNamespace(size int) (*namespace, error) {
	mem, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of memory: %w", size, err)
	}
	return &namespace{mem: mem, uuid: uuidFrom([]byte(rand.Text())), release: func() error { return syscall.Munmap(mem) }}, nil
}

func (n *namespace) blocks() uint64 { return uint64(len(n.mem) / blockSize) }

// register lets devices move data to and from the namespace itself. Hosts get no key to it.
// It fails unless spare bytes more could be registered with each loop as well.
func (n *namespace) register(loops []*loop.Loop, spare int) error {
	room, err := qpactor.Register(make([]byte, spare), 0, loops...)
	if err != nil {
		return err
	}
	n.region, err = qpactor.Register(n.mem, 0, loops...)
	return errors.Join(err, room.Close())
}

// source returns bytes of the namespace for the host to read. The
// library takes those that are not registered through its own buffers.
func (n *namespace) source(offset, size int) qpactor.Buffer {
	if n.region == nil {
		return qpactor.Bytes(n.mem[offset : offset+size])
	}
	return n.region.Buffer(offset, size)
}

// destination is source for the host to write.
func (n *namespace) destination(offset, size int) qpactor.Buffer {
	if n.writesBack {
		return qpactor.Bytes(n.mem[offset : offset+size])
	}
	return n.source(offset, size)
}

// close syncs and frees the namespace. The loops that served it must have ended.
func (n *namespace) close() error {
	var err error
	if n.region != nil {
		err = n.region.Close()
		<-n.region.Done()
	}
	return errors.Join(err, n.syncer.close(), n.release())
}
