package queues

// Slots returns how many more requests the send queue can take.
func (link *Link) Slots() int { return int(link.depth) - int(link.sent-link.freed) }
