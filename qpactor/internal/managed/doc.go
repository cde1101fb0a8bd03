// Package managed is the managed protocol as a state machine, with no lock, link or clock. Its user
// feeds it the frames that arrive, and asks it what to send. docs/wire-formats.md describes the
// protocol.
//
// Agree reads the peer's hello, and NewSession starts a Session on those terms. Then send.go writes
// the header of each outgoing frame, receive.go checks each incoming one, and control.go decides
// when a frame with no data is due. close.go ends a session, and marks.go paces large messages.
package managed
