package provider

// PD is a protection domain.
type PD interface {
	// Register registers memory, which the caller keeps in place until the MR is closed.
	Register(mem []byte, access Access) (MR, error)
	// NewQP makes a QP in the RESET state.
	NewQP(config QPConfig) (QP, error)
	NewSRQ(depth, maxSGE int) (SRQ, error)
	NewAH(attr AHAttr) (AH, error)
	Close() error
}

// Access is ibv_access_flags.
type Access uint32

// The access rights.
const (
	AccessLocalWrite Access = 1 << iota
	AccessRemoteWrite
	AccessRemoteRead
	AccessRemoteAtomic

	// AccessRelaxedOrdering is a hint for Register, which a device without it ignores.
	AccessRelaxedOrdering Access = 1 << 20
	// AccessVetted is not a right, and is not passed to the kernel. It tells Register that the
	// memory is known to be mapped and to suit the rights, so that Register need not inspect it.
	AccessVetted Access = 1 << 31

	// AccessRemote is the set of all the rights that peers can have.
	AccessRemote = AccessRemoteWrite | AccessRemoteRead | AccessRemoteAtomic
)

// MR is registered memory. Once Close returns, the device no longer touches it.
type MR interface {
	// Addr returns the address by which work requests, both local and remote, name the first byte.
	// That is usually the virtual address. On a device that has QuirkReusesKeys, an MR with remote
	// rights has a random address instead.
	Addr() uint64
	LKey() uint32
	RKey() uint32
	Close() error
}

// CompChannel reports armed CQs that gained an entry.
type CompChannel interface {
	FD() int
	// Next returns a CQ that has raised an event. It is fast. The provider acknowledges events in
	// batches, and acknowledges the rest when a CQ closes.
	Next() (CQ, bool, error)
	Close() error
}

// CQ is a completion queue. All its methods except Close are fast.
type CQ interface {
	Entries() int
	// Arm asks for one event on the channel, for the next entry added.
	Arm() error
	// Poll moves the oldest completions into the slice, and returns their number. A number below
	// len(into) means that the queue is empty. Poll allocates nothing.
	Poll(into []Completion) (int, error)
	Close() error
}

// SRQ is a shared receive queue.
type SRQ interface {
	Depth() int
	// SetLimit asks for one AsyncSRQLimitReached when fewer than the given number of receives are
	// left.
	SetLimit(receives int) error
	Close() error
}

// AH is an address handle.
type AH interface {
	Close() error
}

// AHAttr is ibv_ah_attr.
type AHAttr struct {
	DestGID        GID
	FlowLabel      uint32
	SourceGIDIndex uint8
	HopLimit       uint8
	TrafficClass   uint8
	DestLID        uint16
	ServiceLevel   uint8
	SourcePathBits uint8
	StaticRate     uint8
	Global         bool
	Port           uint8
}

// QP is a queue pair. Closing it raises no completions, and takes it off its CM id.
type QP interface {
	// Number returns the QP's number. It is fast.
	Number() uint32
	// Limits returns the capacities granted, which may exceed those asked for. It is fast.
	Limits() QPLimits
	// Capabilities returns the device's capabilities, without those that the connected peer is
	// known to lack. It is fast.
	Capabilities() Capabilities
	Modify(attr QPAttr, mask QPAttrMask) error
	Query() (QPAttr, error)
	AttachMulticast(gid GID, lid uint16) error
	DetachMulticast(gid GID, lid uint16) error
	Close() error
}

// QPType is ibv_qp_type.
type QPType uint8

// The QP types.
const (
	RC QPType = 2
	UD QPType = 4
)

// QPLimits is ibv_qp_cap.
type QPLimits struct {
	SendDepth, RecvDepth int
	SendSGE, RecvSGE     int
	Inline               int
}

// QPConfig is ibv_qp_init_attr.
type QPConfig struct {
	Type           QPType
	SendCQ, RecvCQ CQ
	SRQ            SRQ
	Limits         QPLimits
	SignalAll      bool
}

// QPState is ibv_qp_state.
type QPState uint8

// The QP states.
const (
	StateReset QPState = iota
	StateInit
	StateRTR
	StateRTS
	StateSQD
	StateSQE
	StateError
)

// QPAttrMask is ibv_qp_attr_mask.
type QPAttrMask uint32

// The attributes that Modify can set.
const (
	AttrState              QPAttrMask = 1 << 0
	AttrAccess             QPAttrMask = 1 << 3
	AttrPKeyIndex          QPAttrMask = 1 << 4
	AttrPort               QPAttrMask = 1 << 5
	AttrQKey               QPAttrMask = 1 << 6
	AttrPath               QPAttrMask = 1 << 7
	AttrPathMTU            QPAttrMask = 1 << 8
	AttrACKTimeout         QPAttrMask = 1 << 9
	AttrRetryCount         QPAttrMask = 1 << 10
	AttrRNRRetryCount      QPAttrMask = 1 << 11
	AttrRecvPSN            QPAttrMask = 1 << 12
	AttrInitiatorDepth     QPAttrMask = 1 << 13
	AttrMinRNRTimer        QPAttrMask = 1 << 15
	AttrSendPSN            QPAttrMask = 1 << 16
	AttrResponderResources QPAttrMask = 1 << 17
	AttrDestQP             QPAttrMask = 1 << 20
)

// QPAttr is ibv_qp_attr, with PathMTU in bytes.
type QPAttr struct {
	State              QPState
	Access             Access
	PKeyIndex          uint16
	Port               uint8
	QKey               uint32
	Path               AHAttr
	PathMTU            int
	ACKTimeout         uint8
	RetryCount         uint8
	RNRRetryCount      uint8
	MinRNRTimer        uint8
	RecvPSN, SendPSN   uint32
	InitiatorDepth     uint8
	ResponderResources uint8
	DestQP             uint32
}
