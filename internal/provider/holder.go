package provider

// ReceiveHolder is a QP that can tell what no NIC's can.
type ReceiveHolder interface {
	// HoldsReceive is fast. It reports whether a message has taken a receive and not yet arrived whole.
	HoldsReceive() bool
}
