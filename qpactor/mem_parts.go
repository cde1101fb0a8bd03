package qpactor

import "fmt"

// This file has what sends and operations do with a list of buffers.

// MaxParts is the most parts that one message can have, and the most segments of one batch.
const MaxParts = 4096

// sizeOf returns the total length of the parts, or an error if there are too many of them.
func sizeOf(parts []Buffer) (size int, err error) {
	if len(parts) > MaxParts {
		return 0, fmt.Errorf("%w: %d parts, and the limit is %d", ErrTooLarge, len(parts), MaxParts)
	}
	for i := range parts {
		size += parts[i].Len()
	}
	return size, nil
}

// holdParts holds every part. If one has been released, it holds none and reports false.
func holdParts(parts []Buffer) bool {
	for i := range parts {
		if !parts[i].hold() {
			dropParts(parts[:i])
			return false
		}
	}
	return true
}

// dropParts ends the holds that holdParts took.
func dropParts(parts []Buffer) {
	for i := range parts {
		parts[i].drop()
	}
}

// releaseAll ends the user's ownership of the pooled parts, once a send has accepted them.
func releaseAll(parts []Buffer) {
	for i := range parts {
		parts[i].Release()
	}
}

// copyCached copies bytes that are soon read again, and returns their number. into must have room.
// On amd64 a plain copy of 1 MiB or more writes past the cache, so that the device's own copy takes
// twice as long. That pays only for more bytes than the cache would keep.
func copyCached(into, from []byte) (n int) {
	const piece, mostCached = 512 << 10, 4 << 20
	for len(from)-n > piece && len(from) < mostCached {
		n += copy(into[n:], from[n:n+piece])
	}
	return n + copy(into[n:], from[n:])
}

// copyParts copies held parts, one after another.
func copyParts(into []byte, parts []Buffer) {
	for i := range parts {
		n := copyCached(into, parts[i].bytes())
		into = into[n:]
	}
}

// copyOut copies held parts, and drops their holds.
func copyOut(into []byte, parts []Buffer) {
	copyParts(into, parts)
	dropParts(parts)
}

// cursor is a position in a list of parts: the index of a part, and an offset within it.
type cursor struct{ part, offset uint32 }

// next returns up to most bytes from the cursor on, and moves the cursor past them. It stops at the
// end of a part. The cursor must not be at the end of the list.
func (cur *cursor) next(parts []Buffer, most int) Buffer {
	part := &parts[cur.part]
	start := int(cur.offset)
	end := min(part.Len(), start+most)
	cur.offset = uint32(end)
	if end == part.Len() {
		cur.part++
		cur.offset = 0
	}
	return part.Slice(start, end)
}

// read fills into with the bytes from the cursor on, and moves the cursor past them.
func (cur *cursor) read(parts []Buffer, into []byte) {
	for len(into) > 0 {
		piece := cur.next(parts, len(into))
		into = into[copy(into, piece.bytes()):]
	}
}
