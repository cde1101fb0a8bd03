//go:build !cgo || !linux

package rdmacore

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOpenIsUnsupported(t *testing.T) {
	_, err := Open()
	require.ErrorIs(t, err, errors.ErrUnsupported)
	require.Len(t, Libraries(), 2)
	for _, library := range Libraries() {
		require.ErrorIs(t, library.Err, errors.ErrUnsupported)
	}
}
