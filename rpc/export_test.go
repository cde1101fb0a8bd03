package rpc

// IsTransferring reports whether a ReadOffer or a WriteOffer of c has begun and not returned.
func IsTransferring(c *Call) bool {
	if c.transfers.TryLock() {
		c.transfers.Unlock()
		return false
	}
	return true
}
