package reactor

// Flusher is an actor that queues work for the reactor to post.
type Flusher interface {
	// Flush moves the queued work into the device's batch. It runs on the reactor.
	Flush()
}

// Dirty is a Flusher's entry in the list of those that have work to flush. The owner sets Flusher
// once. From each marking until its Flush begins, the entry belongs to the list.
type Dirty struct {
	Flusher Flusher
	next    *Dirty
}

// MarkDirty has the reactor flush entry in its next pass, and wakes it. It allocates nothing. Any
// goroutine may call it, even with an actor's lock held, but not again for the same entry until
// that Flush has begun.
func (r *Reactor) MarkDirty(entry *Dirty) {
	r.MarkForPush(entry)
	r.Wake()
}

// MarkForPush adds entry to the list, under the same rules as MarkDirty, but wakes nobody. The
// caller must call Push as soon as it holds no lock.
func (r *Reactor) MarkForPush(entry *Dirty) {
	for {
		entry.next = r.dirty.Load()
		if r.dirty.CompareAndSwap(entry.next, entry) {
			return
		}
	}
}

// flushDirty flushes every entry of the list. The usual case, an empty list, is inlined.
func (r *Reactor) flushDirty() {
	if r.dirty.Load() != nil {
		r.flushList()
	}
}

func (r *Reactor) flushList() {
	// The list has the newest entry first. Reverse it, so that the oldest is served first.
	var oldest *Dirty
	for entry := r.dirty.Swap(nil); entry != nil; {
		next := entry.next
		entry.next = oldest
		oldest = entry
		entry = next
	}
	for entry := oldest; entry != nil; {
		// Once Flush has begun, the owner may mark the entry again.
		next := entry.next
		entry.next = nil
		entry.Flusher.Flush()
		entry = next
	}
}
