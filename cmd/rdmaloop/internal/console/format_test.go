package console

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestFiguresHaveThreeDigitsAndAUnit(t *testing.T) {
	assert.Equal(t, "0.85 µs", Duration(850))
	assert.Equal(t, "24.6 µs", Duration(24600))
	assert.Equal(t, "120 ms", Duration(120*time.Millisecond))
	assert.Equal(t, "100 B", Bytes(100))
	assert.Equal(t, "1.5 MiB", Bytes(3<<19))
	assert.Equal(t, "8.00 Gbit/s", BitRate(1e9))
}
