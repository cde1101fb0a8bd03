package qpactor

// SpoilKey makes the device fail a send from b, until mend is called.
func SpoilKey(b Buffer) (mend func()) {
	b.raw.Hold(b.ticket)
	b.raw.Key ^= 0x5555
	return func() {
		b.raw.Key ^= 0x5555
		b.raw.Drop()
	}
}

// IsStopping reports whether the endpoint has given up on what it has not yet sent.
func IsStopping(e *Endpoint) bool { return e.isDoomed() }
