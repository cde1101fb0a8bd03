package verbs

import (
	"fmt"
	"strings"
)

type number interface{ ~uint8 | ~uint32 }

// nameOf spells a value of an enumeration, known or not.
func nameOf[T number](value T, kind string, names []string) string {
	if uint64(value) < uint64(len(names)) && names[value] != "" {
		return names[value]
	}
	return fmt.Sprintf("%s(%d)", kind, uint32(value))
}

// namesOf spells a set of flags; names is indexed by bit.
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
