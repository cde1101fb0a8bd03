package verbs

import "github.com/rdmaloop/rdmaloop/internal/provider"

// Carrier says what moves a connection's bytes. The embedded provider starts each connection on
// TCP, and moves a busy one to shared memory if both ends are on one host. The constants for TCP
// say why a connection has not moved.
type Carrier uint8

const (
	// CarrierDevice is an RDMA device, through the kernel's stack.
	CarrierDevice = Carrier(provider.CarrierDevice)
	// CarrierSharedMemory is memory that the two ends share.
	CarrierSharedMemory = Carrier(provider.CarrierSharedMemory)
	// CarrierTCPUntilBusy means that the connection has too little traffic to be worth moving.
	CarrierTCPUntilBusy = Carrier(provider.CarrierTCPUntilBusy)
	// CarrierTCPRemote means that the peer is on another host, or in another network namespace.
	CarrierTCPRemote = Carrier(provider.CarrierTCPRemote)
	// CarrierTCPOff means that one end has RDMALOOP_SOFT_SHM=0, or does not have shared memory.
	CarrierTCPOff = Carrier(provider.CarrierTCPOff)
	// CarrierTCPRelayed means that a relay or an address translation lies between the ends.
	CarrierTCPRelayed = Carrier(provider.CarrierTCPRelayed)
	// CarrierTCPIsolated means that a sandbox or a namespace keeps the ends from sharing memory.
	CarrierTCPIsolated = Carrier(provider.CarrierTCPIsolated)
	// CarrierTCPAtLimit means that one end is short of shared memory or descriptors for now.
	CarrierTCPAtLimit = Carrier(provider.CarrierTCPAtLimit)
)

// String names the carrier, and gives the reason if it is TCP.
func (c Carrier) String() string { return provider.Carrier(c).String() }

// Carrier returns what moves the bytes of a connected RC QP. Once the connection has ended, and
// after Close, it returns what moved them last. It is fast, and any goroutine may call it.
func (qp *QP) Carrier() Carrier { return Carrier(provider.CarrierOf(qp.raw())) }
