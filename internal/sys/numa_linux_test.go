package sys

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

func TestOnlyAPageThatIsPresentHasANode(t *testing.T) {
	page, err := Map(os.Getpagesize())
	require.NoError(t, err)
	defer func() { require.NoError(t, Unmap(page)) }()
	addr := uintptr(unsafe.Pointer(&page[100]))
	require.Negative(t, NodeOf(addr))
	page[0] = 1
	if NodeOf(addr) == -1 {
		t.Skip("the kernel has no NUMA, or refuses the call")
	}
	require.GreaterOrEqual(t, NodeOf(addr), 0)
}
