package verbs

import (
	"fmt"
	"strings"
)

type number interface{ ~uint8 | ~uint32 }

// nameOf returns the name of an enumeration's value, or "kind(number)" if names has none for it.
func nameOf[T number](value T, kind string, names []string) string {
	if uint64(value) < uint64(len(names)) && names[value] != "" {
		return names[value]
	}
	return fmt.Sprintf("%s(%d)", kind, uint32(value))
}

// namesOf joins the names of the flags in a set. The slice names is indexed by bit number.
func namesOf[T number](set T, names []string) string {
	var parts []string
	for bit, name := range names {
		if flag := T(1) << bit; set&flag != 0 && name != "" {
			parts = append(parts, name)
			set &^= flag
		}
	}
	if set != 0 {
		parts = append(parts, fmt.Sprintf("%#x", uint32(set)))
	}
	if len(parts) == 0 {
		return "none"
	}
	return strings.Join(parts, "|")
}
