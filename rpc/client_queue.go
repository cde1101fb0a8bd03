package rpc

import "container/list"

// line is the attempts that wait for a place. The oldest goes first, but small requests pass a bulk
// one that lacks room. Each kind has its own queue, so that they need not step over those one by one.
type line struct {
	small, bulk list.List
	joined      uint64
}

func (l *line) length() int { return l.small.Len() + l.bulk.Len() }

func (l *line) queueFor(a *attempt) *list.List {
	if a.weight == 0 {
		return &l.small
	}
	return &l.bulk
}

func (l *line) join(a *attempt) {
	l.joined++
	a.number, a.queued = l.joined, l.queueFor(a).PushBack(a)
}

func (l *line) leave(a *attempt) {
	l.queueFor(a).Remove(a.queued)
	a.queued = nil
}

// serve wakes, in turn, those for which take finds a place.
func (l *line) serve(take func(*attempt) bool) {
	small, bulk := firstOf(&l.small), firstOf(&l.bulk)
	for small != nil || bulk != nil {
		next := &small
		if small == nil || bulk != nil && bulk.number < small.number {
			next = &bulk
		}
		a := *next
		if !take(a) {
			*next = nil
			continue
		}
		l.leave(a)
		*next = firstOf(l.queueFor(a))
		a.wake <- struct{}{}
	}
}

func firstOf(queue *list.List) *attempt {
	if queue.Len() == 0 {
		return nil
	}
	return queue.Front().Value.(*attempt)
}
