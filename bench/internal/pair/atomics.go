package pair

import (
	"encoding/binary"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// added checks the result of the caller's oldest addition, and reports whether to make another.
func (c *caller) added(old uint64) (again bool) {
	if uint32(old) != c.Received.Load() {
		child.Exit(fmt.Errorf("addition %d found the counter at %d", c.Received.Load(), old))
	}
	return c.finishOne()
}

// atomicAdds keeps adding 1 to a counter in the server's memory, with FetchAddFunc.
type atomicAdds struct{ job }

func (a atomicAdds) listen(on string) string {
	return a.share(on, make([]byte, pageSize), qpactor.AllowAtomic)
}

func (a atomicAdds) dial(address string, callers []*caller) {
	c, counter := a.dialShared(address)
	caller := callers[0]
	var done func(uint64, error)
	add := func() { child.Check(c.FetchAddFunc(counter, 0, 1, done)) }
	done = func(old uint64, err error) {
		child.Check(err)
		if caller.added(old) {
			add()
		}
	}
	caller.Sent.Add(uint32(caller.inFlight))
	child.Check(c.Do(func() {
		for range caller.inFlight {
			add()
		}
	}))
}

// addRequests does the same with pipelined requests over TCP. A request holds a counter's index and
// what to add to it, and its reply holds the old value.
type addRequests struct{}

func (addRequests) listen(on string) string {
	counters := make([]atomic.Uint64, pageSize/wordSize)
	return tcpStack.serve(on, func(conn net.Conn) error {
		reply := make([]byte, wordSize)
		return converse(conn, &framer{answer: func(request []byte) []byte {
			index := binary.BigEndian.Uint64(request)
			delta := binary.BigEndian.Uint64(request[wordSize:])
			binary.BigEndian.PutUint64(reply, counters[index].Add(delta)-delta)
			return reply
		}})
	})
}

func (addRequests) dial(address string, callers []*caller) {
	conn := tcpStack.connect(address)
	caller := callers[0]
	request := make([]byte, 2*wordSize)
	binary.BigEndian.PutUint64(request[wordSize:], 1)
	f := &framer{answer: func(reply []byte) []byte {
		if caller.added(binary.BigEndian.Uint64(reply)) {
			return request
		}
		return nil
	}}
	caller.Sent.Add(uint32(caller.inFlight))
	for range caller.inFlight {
		f.add(request)
	}
	go func() { child.Check(converse(conn, f)) }()
}
