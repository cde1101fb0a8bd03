package soft

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/provider"
)

// Open returns the provider.
func Open() (provider.Provider, error) {
	return nil, fmt.Errorf("the soft provider has no device yet: %w", errors.ErrUnsupported)
}
