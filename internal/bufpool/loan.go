package bufpool

// A buffer that is lent has one owner, who is the library's user, and any number of holds, which
// the library takes while it or a device uses the bytes. The buffer returns to its pool when it has
// neither. All of this is in the one word Buffer.loan, so any goroutine may call these methods and
// none takes a lock:
//
//	bits 63 to 32   the generation, which each Lend raises
//	bits 31 to 1    the number of holds
//	bit 0           whether the owner still has the buffer
const (
	ownedBit        = 1
	oneHold         = 2
	generationShift = 32
)

// Ticket proves that its bearer owns a lent buffer. It is the loan's generation, so it goes stale
// when the loan ends, and a second release cannot free the buffer under its next owner.
type Ticket uint32

// Lend starts a loan of a buffer that has just been taken, and returns the owner's ticket.
func (b *Buffer) Lend() Ticket {
	return Ticket(b.loan.Add(1<<generationShift|ownedBit) >> generationShift)
}

// Owned reports whether the bearer of t still owns the buffer.
func (b *Buffer) Owned(t Ticket) bool { return t.owns(b.loan.Load()) }

// Hold keeps the buffer out of its pool until Drop, even if the owner releases it. It reports
// false, and does nothing, if t is stale.
func (b *Buffer) Hold(t Ticket) bool { return b.addIfOwned(t, oneHold) }

// Take ends the ownership and takes a hold in one step. It reports false, and does nothing, if t is
// stale.
func (b *Buffer) Take(t Ticket) bool { return b.addIfOwned(t, oneHold-ownedBit) }

// Release ends the ownership. It reports false, and does nothing, if t is stale.
func (b *Buffer) Release(t Ticket) bool {
	if !b.Take(t) {
		return false
	}
	b.Drop()
	return true
}

// Drop ends a hold, and returns the buffer if it has no owner and no other hold. On a nil buffer it
// does nothing.
func (b *Buffer) Drop() {
	if b == nil {
		return
	}
	const minusOneHold = ^uint64(oneHold - 1)
	if uint32(b.loan.Add(minusOneHold)) == 0 {
		b.Put()
	}
}

// owns reports whether t is the ticket of the owner in a loan word.
func (t Ticket) owns(loan uint64) bool {
	return Ticket(loan>>generationShift) == t && loan&ownedBit != 0
}

// addIfOwned adds delta to the loan word, unless t is stale.
func (b *Buffer) addIfOwned(t Ticket, delta uint64) bool {
	for {
		loan := b.loan.Load()
		if !t.owns(loan) {
			return false
		}
		if b.loan.CompareAndSwap(loan, loan+delta) {
			return true
		}
	}
}
