package faults

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdmaloop/rdmaloop/internal/testenv"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// userChangerMain gives up root after it has started, as many daemons do.
func userChangerMain() {
	l, err := loop.New(loop.Config{})
	must(err)
	must(syscall.Setuid(nobody))
	_, err = qpactor.Listen(l, testenv.ListenAddr(), qpactor.Config{}, qpactor.Handler{})
	fmt.Println("result:", err)
}

func TestChangingUserWhileRunningIsExplained(t *testing.T) {
	testenv.RequireGuest(t)
	t.Parallel()
	assert.Contains(t, testenv.Start(t, "user-changer").WaitFor("result:"), "start it as that user instead")
}
