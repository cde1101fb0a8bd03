package main

import (
	"bytes"
	"encoding/binary"
	"strings"
)

// maxNameSize is the most bytes in an NQN, which is the name of a subsystem or of a host.
const maxNameSize = 223

// record is one of NVMe's little-endian structures. Its methods take the byte offset of a field.
type record []byte

func (r record) get16(at int) uint16 { return binary.LittleEndian.Uint16(r[at:]) }
func (r record) get32(at int) uint32 { return binary.LittleEndian.Uint32(r[at:]) }
func (r record) get64(at int) uint64 { return binary.LittleEndian.Uint64(r[at:]) }

func (r record) put16(at int, v uint16) { binary.LittleEndian.PutUint16(r[at:], v) }
func (r record) put32(at int, v uint32) { binary.LittleEndian.PutUint32(r[at:], v) }
func (r record) put64(at int, v uint64) { binary.LittleEndian.PutUint64(r[at:], v) }

// putText fills an ASCII field of size bytes. It pads the text with spaces, or cuts it to fit.
func (r record) putText(at, size int, text string) {
	copy(r[at:at+size], text+strings.Repeat(" ", size))
}

// getName returns the NQN in a field. It returns "" if no NUL ends the name within maxNameSize.
func (r record) getName(at int) string {
	name, _, ended := bytes.Cut(r[at:at+maxNameSize+1], []byte{0})
	if !ended {
		return ""
	}
	return string(name)
}
