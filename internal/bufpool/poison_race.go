//go:build race

package bufpool

// Poison overwrites released bytes with 0xDB. The race detector cannot see mapped memory, so this
// makes a use after release show up as wrong data in race builds.
func Poison(mem []byte) {
	if len(mem) == 0 {
		return
	}
	mem[0] = 0xDB
	for done := 1; done < len(mem); done *= 2 {
		copy(mem[done:], mem[:done])
	}
}
