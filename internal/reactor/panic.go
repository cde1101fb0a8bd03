package reactor

import (
	"fmt"
	"os"

	"go.uber.org/zap"
)

// ReportPanic counts and logs a callback's panic. who is the callback's actor, and value is what
// the callback panicked with. A nil value means that the callback called runtime.Goexit. If neither
// the log nor an OnClose will show the panic, it is written to standard error.
//
// Any goroutine may call it, but must hold no lock that who.String takes.
func (r *Reactor) ReportPanic(who fmt.Stringer, value any, stack []byte, takenByOnClose bool) {
	r.Counters.Panics.Add(1)
	if value == nil {
		value = "runtime.Goexit was called"
	}
	if entry := r.Log.Check(zap.ErrorLevel, "a callback panicked"); entry != nil {
		entry.Write(zap.Stringer("actor", who), zap.Any("panic", value), zap.ByteString("stack", stack))
	} else if !takenByOnClose {
		// The value may hold a peer's bytes, so it is quoted.
		fmt.Fprintf(os.Stderr, "rdmaloop: a callback panicked (%v): %q\n%s\n", who, fmt.Sprint(value), stack)
	}
}
