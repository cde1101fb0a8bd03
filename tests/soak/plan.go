package main

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
)

const (
	// window is the most messages that a client has in flight. That many of the largest size stay
	// below the high-water mark.
	window    = 32
	frameSize = 8 << 10
	// endless is the count in the plan of a connection that sends until the run is over.
	endless = math.MaxUint32
)

// Most messages are smaller than usualLimit. One in largeOneIn may be of any size below largest.
const (
	smallest   = 8
	usualLimit = 128
	largest    = 30 << 10
	largeOneIn = 64
)

// ending is how a connection is meant to end.
type ending uint8

// The graceful endings come first, up to goodbye.
const (
	clientCloses ending = iota
	clientClosesEarly
	serverCloses
	// goodbye tells the server that the run is over.
	goodbye
	clientAborts
	serverAborts
	clientBreaks
	// endings is the number of them.
	endings
)

var endingNames = [endings]string{
	clientCloses:      "closed by the client",
	clientClosesEarly: "closed by the client with messages under way",
	serverCloses:      "closed by the server",
	goodbye:           "to end the run",
	clientAborts:      "aborted by the client",
	serverAborts:      "aborted by the server",
	clientBreaks:      "broken by a QP error",
}

func (e ending) graceful() bool { return e <= goodbye }

// plan says what one connection will do. It travels as private data, so that both ends know every
// byte that is to come.
type plan struct {
	seed uint64
	// count is how many messages the client sends.
	count  uint32
	ending ending
}

const planSize = 13

func (p plan) encode() []byte {
	b := binary.BigEndian.AppendUint64(nil, p.seed)
	b = binary.BigEndian.AppendUint32(b, p.count)
	return append(b, byte(p.ending))
}

func decodePlan(b []byte) (plan, bool) {
	if len(b) != planSize || ending(b[12]) >= endings {
		return plan{}, false
	}
	return plan{
		seed:   binary.BigEndian.Uint64(b),
		count:  binary.BigEndian.Uint32(b[8:]),
		ending: ending(b[12]),
	}, true
}

// cutOffAt returns after how many messages an ending that is not graceful cuts the connection off.
func (p plan) cutOffAt() uint32 { return (p.count + 1) / 2 }

// noiseOffsets is the number of places in noise at which a message can start.
const noiseOffsets = 1 << 16

// noise is the random bytes from which all messages are cut. It is the same in every process.
var noise = func() []byte {
	b := make([]byte, noiseOffsets+largest)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// message returns the connection's nth message. It is a stretch of noise whose place and length
// follow from the seed and n.
func (p plan) message(n uint32) []byte {
	var rng rand.PCG
	rng.Seed(p.seed, uint64(n))
	// Separate bits of one random number choose the place, whether it is large, and the size.
	random := rng.Uint64()
	offset := random % noiseOffsets
	limit := uint64(usualLimit)
	if (random>>16)%largeOneIn == 0 {
		limit = largest
	}
	size := smallest + (random>>32)%(limit-smallest)
	return noise[offset:][:size]
}
