package sys

import (
	"math"
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheTightestControlGroupLimitsMemory(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.CopyFS(root, fstest.MapFS{
		"slice/memory.max":             {Data: []byte("5000\n")},
		"slice/service/memory.max":     {Data: []byte("max\n")},
		"memory/memory.limit_in_bytes": {Data: []byte("7000\n")},
	}))
	assert.EqualValues(t, 5000, groupLimit(root, "0::/slice/service\n"))
	assert.EqualValues(t, 7000, groupLimit(root, "5:cpu:/slice\n4:memory:/docker/hidden\n"))
	assert.Equal(t, int64(math.MaxInt64), groupLimit(root, "0::/elsewhere\n"))
}
