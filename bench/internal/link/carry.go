package link

import (
	"os"
	"sync"
	"time"
)

const (
	// mtu is near the largest that IP allows, so that carrying the packets takes little CPU.
	mtu = 65000
	// mostPackets is how many may be on their way in one direction. No flow here comes near it.
	mostPackets = 4096
)

type packet struct {
	data [mtu]byte
	size int
	due  time.Time
}

var packets = sync.Pool{New: func() any { return new(packet) }}

// carry moves one direction of a link, until from is closed.
func (s Shape) carry(from, to *os.File) {
	onTheWay := make(chan *packet, mostPackets)
	go s.accept(from, onTheWay)
	for p := range onTheWay {
		time.Sleep(time.Until(p.due))
		_, _ = to.Write(p.data[:p.size]) // A link may lose packets, as it does once it is closed.
		packets.Put(p)
	}
}

// accept gives each packet the time at which it is to arrive.
func (s Shape) accept(from *os.File, onTheWay chan<- *packet) {
	defer close(onTheWay)
	var busyUntil time.Time
	for {
		p := packets.Get().(*packet)
		size, err := from.Read(p.data[:])
		if err != nil {
			return
		}
		if now := time.Now(); busyUntil.Before(now) {
			busyUntil = now
		}
		if s.Rate > 0 {
			busyUntil = busyUntil.Add(time.Duration(size) * time.Second / time.Duration(s.Rate))
		}
		p.size = size
		p.due = busyUntil.Add(s.RoundTrip / 2)
		onTheWay <- p
	}
}
