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
	// uuid lets a host that reconnects tell whether it has found the same disk.
	uuid uuid
	// region is nil if mem is not registered.
	region *qpactor.Region
	// writesBack is set for a file whose pages the kernel writes back to a disk. A device must not
	// write straight into those pages, because the kernel would not know that they had changed.
	writesBack bool
	syncer     syncer
	// release unmaps mem, and closes the file if there is one.
	release func() error
}

func newMemoryNamespace(size int) (*namespace, error) {
	mem, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of memory: %w", size, err)
	}
	return &namespace{
		mem: mem,
		// Memory starts out empty, so it is a different disk each time.
		uuid:    uuidFrom([]byte(rand.Text())),
		release: func() error { return syscall.Munmap(mem) },
	}, nil
}

func (n *namespace) blocks() uint64 { return uint64(len(n.mem) / blockSize) }

// register lets the loops' devices move data straight to and from the namespace. Hosts get no key
// to it. It fails unless each loop could still register another spare bytes afterwards, which the
// hosts' queues will need.
func (n *namespace) register(loops []*loop.Loop, spare int) error {
	const noRemoteRights = 0
	// Hold the spare room while the namespace is being registered.
	reserve, err := qpactor.Register(make([]byte, spare), noRemoteRights, loops...)
	if err != nil {
		return err
	}
	n.region, err = qpactor.Register(n.mem, noRemoteRights, loops...)
	return errors.Join(err, reserve.Close())
}

// source returns a range of the namespace for a host to read. If the namespace is not registered,
// the library copies the bytes through its own buffers.
func (n *namespace) source(offset, size int) qpactor.Buffer {
	if n.region == nil {
		return qpactor.Bytes(n.mem[offset : offset+size])
	}
	return n.region.Buffer(offset, size)
}

// destination returns a range of the namespace for a host to write. The library copies the bytes
// there if the namespace is not registered, or if the kernel has to see the writes.
func (n *namespace) destination(offset, size int) qpactor.Buffer {
	if n.region == nil || n.writesBack {
		return qpactor.Bytes(n.mem[offset : offset+size])
	}
	return n.region.Buffer(offset, size)
}

// close syncs and frees the namespace. The loops that served it must have ended.
func (n *namespace) close() error {
	var regionErr error
	if n.region != nil {
		regionErr = n.region.Close()
		<-n.region.Done()
	}
	syncErr := n.syncer.close()
	releaseErr := n.release()
	return errors.Join(regionErr, syncErr, releaseErr)
}
