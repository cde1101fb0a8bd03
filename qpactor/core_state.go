package qpactor

// stateEntry is a node in the list of the user's values, which has one value for each type.
type stateEntry struct {
	value any
	next  *stateEntry
}

// stateIn finds the user's value of type T, or adds one. It takes no lock: entries are only ever
// added, at the front, and a goroutine that loses that race looks again.
func stateIn[T any](c *core) *T {
	for {
		first := c.userState.Load()
		for entry := first; entry != nil; entry = entry.next {
			if value, ok := entry.value.(*T); ok {
				return value
			}
		}
		value := new(T)
		if c.userState.CompareAndSwap(first, &stateEntry{value: value, next: first}) {
			return value
		}
	}
}
