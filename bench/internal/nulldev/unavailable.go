//go:build !cgo || !linux

package nulldev

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
)

func play(job, child.Pipe) error { return errors.New("the null device needs Linux and cgo") }
