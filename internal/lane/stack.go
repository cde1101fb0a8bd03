package lane

// slowCallStack is the stack, in bytes, that a lane's goroutine reserves for its calls.
const slowCallStack = 8 << 10

// growStack grows a new goroutine's stack in one step, while the stack is still shallow. The
// runtime would otherwise double it several times from deep inside a slow call, and moving all
// those frames would take a third of a handshake's instructions.
//
// Callers pass false. The function's frame is reserved on entry, so the array need never be
// touched. The argument and the call of lastByte only keep the compiler from removing it.
//
//go:noinline
func growStack(touch bool) byte {
	if !touch {
		return 0
	}
	var frame [slowCallStack]byte
	return lastByte(frame[:])
}

//go:noinline
func lastByte(b []byte) byte { return b[len(b)-1] }
