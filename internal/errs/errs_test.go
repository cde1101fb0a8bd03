package errs_test

import (
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/errs"
)

func TestAWordedErrorMatchesItsKindAndDoesNotRepeatIt(t *testing.T) {
	err := errs.Worded(io.EOF, "the peer left after %d bytes", 3)
	assert.EqualError(t, err, "the peer left after 3 bytes")
	assert.ErrorIs(t, err, io.EOF)
}

func TestWithinNamesTheBoundThatWasPassed(t *testing.T) {
	assert.NoError(t, errs.Within("Depth", 1, 1, 8, "rxe0"))
	assert.NoError(t, errs.Within("Depth", 8, 1, 8, "rxe0"))
	assert.EqualError(t, errs.Within("Depth", 0, 1, 8, "rxe0"), "Depth is 0, but rxe0 takes at least 1")
	assert.EqualError(t, errs.Within("Depth", 9, 1, 8, "rxe0"), "Depth is 9, but rxe0 takes at most 8")
	assert.ErrorIs(t, errs.Within("Depth", 9, 1, 8, "rxe0"), syscall.EINVAL)
}
