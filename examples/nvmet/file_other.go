//go:build !linux

package main

import (
	"errors"
	"fmt"
)

func newFileNamespace(string, int, string) (*namespace, error) {
	return nil, fmt.Errorf("serving a file needs Linux: %w", errors.ErrUnsupported)
}
