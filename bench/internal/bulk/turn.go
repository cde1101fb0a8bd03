package bulk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
)

// contender is a server and its client. Both run until the process ends.
type contender interface {
	listen(j job) (address string, err error)
	// dial starts the transfers, and counts each that is complete.
	dial(j job, complete *atomic.Uint64) error
}

func (j job) contender() contender {
	return map[way]contender{overTCP: stream{}, overRdmanet: stream{}, bySend: messages{}, byRead: oneSided{}, byWrite: oneSided{}}[j.Way]
}

func must(err error) {
	if err != nil {
		child.Exit(err)
	}
}

// payload returns size bytes, all of whose pages are touched.
func payload(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(i % 251)
	}
	return data
}

// stamp and check mark a transfer at both ends. Comparing every byte would cost as much as a copy.
func stamp(data []byte, number uint64) {
	binary.BigEndian.PutUint64(data, number)
	binary.BigEndian.PutUint64(data[len(data)-8:], number)
}

func check(data []byte, size int, number uint64) error {
	if len(data) != size || binary.BigEndian.Uint64(data) != number || binary.BigEndian.Uint64(data[size-8:]) != number {
		return fmt.Errorf("transfer %d arrived wrong", number)
	}
	return nil
}

func serve(j job, parent child.Pipe) error {
	address, err := j.contender().listen(j)
	if err != nil {
		return err
	}
	stopProfile, err := j.StartProfile("-server")
	if err != nil {
		return err
	}
	if err := parent.Write(address); err != nil {
		return err
	}
	parent.AwaitEnd()
	return stopProfile()
}

func drive(j job, parent child.Pipe) error {
	var complete atomic.Uint64
	if err := j.contender().dial(j, &complete); err != nil {
		return err
	}
	// The window opens and closes as a transfer completes, since one can take much of it.
	look := func() (at time.Time, count, mallocs uint64) {
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		for seen, limit := complete.Load(), time.Now().Add(time.Minute); complete.Load() < seen+inFlight; time.Sleep(time.Millisecond) {
			if time.Now().After(limit) {
				must(errors.New("no transfer completed within a minute"))
			}
		}
		return time.Now(), complete.Load(), memory.Mallocs
	}
	look()
	time.Sleep(j.WarmUp())
	stopProfile, err := j.StartProfile("-client")
	if err != nil {
		return err
	}
	start, count0, mallocs0 := look()
	time.Sleep(j.Length)
	end, count1, mallocs1 := look()
	n := float64(count1 - count0)
	return errors.Join(stopProfile(), parent.Write(measure.Sample{
		rate: n * float64(j.Size) / 1e6 / end.Sub(start).Seconds(), allocations: float64(mallocs1-mallocs0) / n,
	}))
}
