package loop_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/rdmaloop/rdmaloop/loop"
)

func Example() {
	l, err := loop.New(loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	l.AfterFunc(time.Millisecond, func() {
		fmt.Println("a callback can begin the shutdown")
		l.BeginShutdown(context.Background())
	})
	<-l.Done()
	fmt.Println("connections left:", l.Stats().Conns)
	// Output:
	// a callback can begin the shutdown
	// connections left: 0
}

func ExampleNewGroup() {
	group, err := loop.NewGroup(2, loop.Config{})
	if err != nil {
		log.Fatal(err)
	}
	// Give the group to qpactor.ListenGroup, and dial on group.Next().
	fmt.Println(len(group.Loops()), "loops")
	fmt.Println(group.Close())
	// Output:
	// 2 loops
	// <nil>
}
