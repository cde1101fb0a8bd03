//go:build !linux

package netns

import (
	"errors"
	"os"
)

func enter(*os.File) error { return errors.ErrUnsupported }

func isMainThread() bool { return false }
