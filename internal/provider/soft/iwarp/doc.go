// Package iwarp encodes and decodes iWARP: MPA (RFC 5044 and 6581), DDP (RFC 5041) and RDMAP (RFC
// 5040 and 7306). It does no I/O and trusts no input. What it decodes points into the bytes that it
// was given.
//
// A connection opens with the [Handshake] of handshake.go. All that follows is frames, or FPDUs,
// each of which holds one [Segment] of a message (segment.go). sequence.go checks their order, and
// bodies.go and terminate.go have the payloads that the protocol itself defines. rings.go has the
// message that rdmaloop adds.
package iwarp
