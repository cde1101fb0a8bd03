//go:build !cgo || !linux

package nulldev

import (
	"errors"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
)

var errUnavailable = errors.New("the null device needs Linux and cgo")

func play(job, child.Pipe) error           { return errUnavailable }
func playLarge(largeJob, child.Pipe) error { return errUnavailable }
