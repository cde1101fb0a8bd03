//go:build cgo && linux

package nulldev

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/bench/internal/measure"
	"github.com/rdmaloop/rdmaloop/qpactor"
	"github.com/rdmaloop/rdmaloop/verbs"
)

func playLarge(j largeJob, parent child.Pipe) error {
	if err := loadFixture(); err != nil {
		return err
	}
	var messages atomic.Uint64
	source := make([]byte, largeMessage)
	for i := range source {
		source[i] = byte(i) // Untouched pages would all be one page of zeros.
	}
	if j.OnlyCopies {
		go func() {
			for sent, received := make([]byte, largeMessage), make([]byte, largeMessage); ; messages.Add(1) {
				copy(sent, source)
				copy(received, sent)
			}
		}()
	} else if err := j.sendToSelf(source, &messages); err != nil {
		return err
	}
	look := func() (cpu time.Duration, count, mallocs uint64, err error) {
		seen := messages.Load()
		err = await("a message", func(counters) bool { return messages.Load() > seen+4 })
		var memory runtime.MemStats
		runtime.ReadMemStats(&memory)
		c, fault := readCounters()
		return measure.Used().CPU - time.Duration(c.mirrorNanos), messages.Load(), memory.Mallocs, errors.Join(err, fault)
	}
	time.Sleep(j.WarmUp())
	stopProfile, err := j.StartProfile("")
	if err != nil {
		return err
	}
	cpu0, count0, mallocs0, err0 := look()
	time.Sleep(j.Length)
	cpu1, count1, mallocs1, err1 := look()
	if err := errors.Join(err0, err1, stopProfile()); err != nil {
		return err
	}
	n := float64(count1 - count0)
	return parent.Write(measure.Sample{cpuPerLarge: (cpu1 - cpu0).Seconds() * 1e6 / n, allocations: float64(mallocs1-mallocs0) / n})
}

// sendToSelf keeps two messages in flight over the mirror. Each carries its number at both ends.
func (j largeJob) sendToSelf(source []byte, received *atomic.Uint64) error {
	mirror()
	l, err := j.NewLoop(verbs.RDMACore)
	if err != nil {
		return err
	}
	inFlight := make(chan struct{}, 2)
	keepSending := func(c *qpactor.Conn) {
		for number := uint64(0); ; number++ {
			inFlight <- struct{}{}
			binary.BigEndian.PutUint64(source, number)
			binary.BigEndian.PutUint64(source[largeMessage-8:], number)
			if err := c.SendContext(context.Background(), source); err != nil {
				die(err)
			}
		}
	}
	_, err = qpactor.Listen(l, deviceAddr+":7471", qpactor.Config{}, qpactor.Handler{
		OnOpen:  func(c *qpactor.Conn) { go keepSending(c) },
		OnClose: ended[*qpactor.Conn],
		OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
			want := received.Add(1) - 1
			if len(m.Data) != largeMessage || binary.BigEndian.Uint64(m.Data) != want || binary.BigEndian.Uint64(m.Data[largeMessage-8:]) != want {
				die(fmt.Errorf("message %d came back wrong", want))
			}
			<-inFlight
		},
	})
	if err == nil {
		dial(1, true)
	}
	return err
}
