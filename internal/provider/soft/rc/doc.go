// Package rc is the embedded provider's RC transport. It carries a QP's requests as iWARP frames
// over a byte stream, which the connection manager hands it once the handshake is over.
//
// Start with qp.go, where posts enter, and then stream.go, whose advance method drives everything.
//
//   - connect.go is what the connection manager calls, and terminate.go ends a stream.
//   - transmit.go decides when to write, and transmit_frames.go turns requests into frames.
//   - receive.go cuts the peer's bytes into frames, and execute.go acts on them. receive_direct.go
//     reads large payloads straight into place.
//   - blocks.go moves many small blocks with one frame each way.
//   - socket.go moves the bytes, through TCP or through shared rings. No other file does.
//   - rings_pairing.go moves a stream to rings and back, when rings_policy.go says so. rings.go
//     serves the rings meanwhile.
//
// The QP's Mutex guards all of a stream's state.
package rc
