//go:build linux

package memory

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/iwarp"
)

func TestRegionsThatShareAPlaceInTheCacheStayApart(t *testing.T) {
	domain := &Domain{Keys: new(KeyTable)}
	// With more regions than places, some must share one.
	regions := make([]*Region, cacheSize+1)
	mem := make([]byte, len(regions))
	for i := range regions {
		var err error
		regions[i], err = domain.Register(mem[i:][:1], provider.AccessLocalWrite|provider.AccessVetted)
		require.NoError(t, err)
	}
	find := func(i int) error {
		_, err := domain.find(provider.SGE{Addr: regions[i].Addr(), Length: 1, LKey: regions[i].Key()}, 0)
		return err
	}
	for i := range regions {
		require.NoError(t, find(i))
	}
	for i := range regions {
		require.NoError(t, find(i))
		regions[i].Deregister()
		require.ErrorIs(t, find(i), iwarp.FaultSTag)
	}
}
