package reassembly

import (
	"container/list"
	"time"
)

// firstAllowance is how much the sender of a message that had to wait may send at the start of its
// turn.
const firstAllowance = 64 << 10

// Account is what one connection holds of a [Budget]: at most one unfinished message, the finished
// ones that its handler is not done with, and its advance. The zero value holds nothing.
type Account struct {
	unfinished
	// finished is the bytes of messages that had a turn, and that the handler is not done with.
	finished int64
	// advance is the bytes of later messages that the sender may send without asking.
	advance int64
	// sharing means that the account counts among those that divide the memory for advances. Its
	// own advance may be 0 all the same.
	sharing bool
	// heldBack means that the connection delivers nothing at present.
	heldBack bool
	// lastLine is the line that gave the account its latest turn, and lastClass is the size class
	// of that line.
	lastLine  *line
	lastClass int
	// unhandledFor is how long finished messages have waited without the handler taking one.
	unhandledFor time.Duration
	// idleFor is how long ago the latest message began.
	idleFor time.Duration
}

// unfinished is the state of a message that has arrived in part.
type unfinished struct {
	// size is the message's whole length, and arrived is how much of it has come.
	size, arrived int64
	// held is the memory that is set aside for the message.
	held int64
	// arrivedBeforeTurn is how much had come when the latest turn began.
	arrivedBeforeTurn int64
	hasTurn           bool
	// slow means that the sender has been found slow. It stays set until the message ends.
	slow bool
	// waited means that the message has stood in a line. It stays set until the message ends.
	waited bool
	// turnWentUnused means that the message was parked after a turn in which nothing came.
	turnWentUnused bool
	// place is the message's entry in a line of the group waitsIn. Both are nil unless it waits.
	place   *list.Element
	waitsIn *lineGroup
	// checkpoint is where the measurement of the sender's pace starts.
	checkpoint checkpoint
}

// HasTurn reports whether the unfinished message may arrive in full.
func (a *Account) HasTurn() bool { return a.hasTurn }

// Parked reports whether the unfinished message has lost its turn, and has yet to get another.
func (a *Account) Parked() bool { return a.slow && !a.hasTurn }

// Waiting reports whether the unfinished message is in line for a turn.
func (a *Account) Waiting() bool { return a.place != nil }

// Busy reports whether the account has an unfinished message, or one that has yet to be handled.
func (a *Account) Busy() bool { return a.size > 0 || a.finished > 0 }

// Sharing reports whether the account has a share of the memory for advances. The caller must go on
// calling [Budget.Tick] while it has, since that is what takes an unused share back.
func (a *Account) Sharing() bool { return a.sharing }

// Advance returns how many bytes of later messages the sender may send without asking.
func (a *Account) Advance() int { return int(a.advance) }

// Allowance returns how many more bytes the sender may send, given that its message has a turn.
//
// If the message had to wait, memory is scarce. The allowance then starts small and grows by twice
// what has come in this turn, so that a sender that proves slow holds little when it is parked.
func (a *Account) Allowance() int {
	missing := a.size - a.arrived
	if a.waited {
		return int(min(missing, firstAllowance+2*a.arrivedInTurn()))
	}
	return int(missing + a.advance)
}

func (a *Account) arrivedInTurn() int64 { return a.arrived - a.arrivedBeforeTurn }
