package provider

// Carrier says what moves a connection's bytes and, if that is the embedded provider's TCP socket,
// why it is not shared memory. The values from CarrierTCPOff on travel in the embedded provider's
// refusals, so they never change.
type Carrier uint8

const (
	// CarrierDevice is any device but the embedded provider's.
	CarrierDevice Carrier = iota
	// CarrierSharedMemory is a pair of rings that the two ends share.
	CarrierSharedMemory
	// CarrierTCPUntilBusy means that the connection has too little traffic to be worth rings.
	CarrierTCPUntilBusy
	// CarrierTCPRemote means that the peer's address is not this end's own.
	CarrierTCPRemote
	// CarrierTCPOff means that one end has shared memory turned off, or does not have it.
	CarrierTCPOff
	// CarrierTCPRelayed means that the two ends hold different TCP connections.
	CarrierTCPRelayed
	// CarrierTCPIsolated means that a sandbox or a namespace keeps the ends from sharing memory.
	CarrierTCPIsolated
	// CarrierTCPAtLimit means that one end is short of rings, memory or descriptors for now.
	CarrierTCPAtLimit
)

// String names the carrier, and gives the reason if it is TCP.
func (c Carrier) String() string {
	switch c {
	case CarrierDevice:
		return "the device"
	case CarrierSharedMemory:
		return "shared memory"
	case CarrierTCPUntilBusy:
		return "TCP, until the connection is busy"
	case CarrierTCPRemote:
		return "TCP, because the peer is on another host or in another network namespace"
	case CarrierTCPOff:
		return "TCP, because one end lacks shared memory or has RDMALOOP_SOFT_SHM=0"
	case CarrierTCPRelayed:
		return "TCP, because a relay or an address translation lies between the ends"
	case CarrierTCPIsolated:
		return "TCP, because a sandbox or a namespace keeps the ends from sharing memory"
	case CarrierTCPAtLimit:
		return "TCP, because one end is at its limit of rings, memory or descriptors"
	}
	return "an unknown carrier"
}
