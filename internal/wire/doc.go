// Package wire encodes and decodes the bytes that peers exchange. It keeps no state.
//
// A managed connection opens with a [Hello] in each direction, or is rejected with a [Refusal].
// Each of its frames then starts with a [Header], and a frame of several messages holds a [Packed].
// A [Descriptor] names a registered region. All integers are big-endian. docs/wire-formats.md gives
// the layouts.
package wire
