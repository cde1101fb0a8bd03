package qpactor_test

import (
	"testing"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }
