package nulldev

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/testenv/cbuild"
	"github.com/rdmaloop/rdmaloop/internal/testenv/imitation"
)

func TestTheDeviceCatchesAServersMistakes(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, imitation.Null.Build(t.Context(), dir))
	require.NoError(t, cbuild.Compile(t.Context(), os.DirFS("testdata"), dir,
		"-o", "misuse", "misuse.c", "-L.", "-limitation", "-Wl,-rpath,"+dir))
	for mistake, verdict := range map[string]string{
		"none":         "^100 echoed; $",
		"empty-write":  "^100 echoed; $",
		"corrupt":      "^0 echoed; .*not the echo that was due",
		"send-twice":   "^1 echoed; .*not the echo that was due",
		"key":          "^0 echoed; .*not registered",
		"unsignalled":  "^32 echoed; .*overfilled its send queue",
		"repost-twice": "^1 echoed; more than 16 receives",
		"no-repost":    "^16 echoed; $",
	} {
		output, err := exec.CommandContext(t.Context(), filepath.Join(dir, "misuse"), mistake).Output()
		require.NoError(t, err, mistake)
		assert.Regexp(t, verdict, string(output), mistake)
	}
}
