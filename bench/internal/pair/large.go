package pair

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// block is the memory of one large transfer.
type block []byte

// serversStamp marks the block that clients read.
const serversStamp = 7

// newBlock touches every page, since untouched ones would all be one page of zeros.
func newBlock(size int, number uint32) block {
	b := make(block, size)
	for i := range b {
		b[i] = byte(i % 251)
	}
	b.stamp(number)
	return b
}

// stamp writes the number at both ends of the block. check looks only there, because comparing
// every byte would cost as much as a copy.
func (b block) stamp(number uint32) {
	binary.BigEndian.PutUint32(b, number)
	binary.BigEndian.PutUint32(b[len(b)-4:], number)
}

func (b block) check(size int, number uint32) {
	if len(b) != size || binary.BigEndian.Uint32(b) != number || binary.BigEndian.Uint32(b[size-4:]) != number {
		child.Exit(fmt.Errorf("transfer %d arrived wrong", number))
	}
}

// keepSending sends blocks from a goroutine. Call the func that it returns for each block that the
// server has acknowledged.
func (c *caller) keepSending(size int, send func([]byte) error) (acknowledged func()) {
	unacknowledged := make(chan struct{}, c.inFlight)
	go func() {
		data := newBlock(size, 0)
		for !c.stopping.Load() {
			unacknowledged <- struct{}{}
			data.stamp(c.Sent.Add(1))
			child.Check(send(data))
		}
	}()
	return func() {
		c.Received.Add(1)
		<-unacknowledged
	}
}

// keepFetching repeats a fetch that must fill data with the server's block.
func (c *caller) keepFetching(data block, fetch func() error) {
	c.keepDoing(func() {
		data.stamp(0)
		child.Check(fetch())
		data.check(len(data), serversStamp)
	})
}

// largeWrites writes blocks to a net.Conn. The server answers each block with a byte.
type largeWrites struct {
	job
	transport netStack
	write     func(conn net.Conn, data []byte) error
}

func writeWhole(conn net.Conn, data []byte) error {
	_, err := conn.Write(data)
	return err
}

const pieces, pieceSize = 64, 512

// pieceWriter writes a block as one net.Buffers after another. A TCP connection takes each with one
// writev.
type pieceWriter struct {
	room    [pieces][]byte
	buffers net.Buffers
}

func (w *pieceWriter) write(conn net.Conn, data []byte) error {
	for group := range slices.Chunk(data, pieces*pieceSize) {
		w.buffers = slices.AppendSeq(w.room[:0], slices.Chunk(group, pieceSize))
		if _, err := w.buffers.WriteTo(conn); err != nil {
			return err
		}
	}
	return nil
}

func (w largeWrites) listen(on string) string {
	return w.transport.serve(on, func(conn net.Conn) error {
		data := make(block, w.Size)
		for number := uint32(1); ; number++ {
			if _, err := io.ReadFull(conn, data); err != nil {
				return err
			}
			data.check(w.Size, number)
			if _, err := conn.Write(data[:1]); err != nil {
				return err
			}
		}
	})
}

func (w largeWrites) dial(address string, callers []*caller) {
	conn := w.transport.connect(address)
	acknowledged := callers[0].keepSending(w.Size, func(data []byte) error { return w.write(conn, data) })
	go func() {
		ack := make([]byte, 1)
		for {
			child.Must(conn.Read(ack))
			acknowledged()
		}
	}()
}

// largeMessages sends each block as a message. The server answers each with a byte.
type largeMessages struct{ job }

func (l largeMessages) listen(on string) string {
	var number uint32
	return l.listenWith(on, qpactor.Handler{OnMessage: func(c *qpactor.Conn, m qpactor.Message) {
		number++
		block(m.Data).check(l.Size, number)
		_ = c.Send(m.Data[:1]) // It fails only once the client has gone.
	}})
}

func (l largeMessages) dial(address string, callers []*caller) {
	var acknowledged func()
	dialWith(l.newLoop(), address, qpactor.Handler{
		OnOpen: func(c *qpactor.Conn) {
			send := func(data []byte) error { return c.SendContext(context.Background(), data) }
			acknowledged = callers[0].keepSending(l.Size, send)
		},
		OnMessage: func(*qpactor.Conn, qpactor.Message) { acknowledged() },
	})
}

// oneSided does READs or WRITEs between slices that both ends have registered. The callers share a
// connection.
type oneSided struct{ job }

func (o oneSided) listen(on string) string {
	return o.share(on, newBlock(o.Size, serversStamp), qpactor.AllowRead|qpactor.AllowWrite)
}

func (o oneSided) dial(address string, callers []*caller) {
	ctx := context.Background()
	c, remote := o.dialShared(address)
	for _, caller := range callers {
		data := newBlock(o.Size, 0)
		local := child.Must(c.Memory().Register(data, qpactor.AllowWrite)).Buffer(0, o.Size)
		if o.Stack == writes {
			go caller.keepDoing(func() { child.Check(c.Write(ctx, remote, 0, local)) })
		} else {
			go caller.keepFetching(data, func() error { return c.Read(ctx, local, remote, 0) })
		}
	}
}

// largeBatchReads fetches Size bytes with each ReadBatch, in blocks that are no neighbours at the
// server. The callers share a connection.
type largeBatchReads struct{ job }

func (b largeBatchReads) listen(on string) string {
	joined := newBlock(b.Size, serversStamp)
	table := make([]byte, 2*b.Size)
	for offset := 0; offset < b.Size; offset += b.Block {
		copy(table[2*offset:], joined[offset:][:b.Block])
	}
	return b.share(on, table, qpactor.AllowRead)
}

func (b largeBatchReads) dial(address string, callers []*caller) {
	c, remote := b.dialShared(address)
	for _, caller := range callers {
		data := newBlock(b.Size, 0)
		local := child.Must(c.Memory().Register(data, qpactor.AllowWrite))
		var segments []qpactor.Segment
		for offset := 0; offset < b.Size; offset += b.Block {
			segment := qpactor.Segment{Local: local.Buffer(offset, b.Block), Remote: remote, Offset: uint64(2 * offset)}
			segments = append(segments, segment)
		}
		go caller.keepFetching(data, func() error { return c.ReadBatch(context.Background(), segments) })
	}
}

// share starts a server that gives its client the rights to memory.
func (j job) share(on string, memory []byte, rights qpactor.Rights) (address string) {
	return j.listenWith(on, qpactor.Handler{OnRequest: func(r *qpactor.Request) {
		region := child.Must(r.Memory().Register(memory, rights))
		child.Must(r.Accept(child.Must(region.Remote().MarshalBinary())))
	}})
}

// dialShared connects to a server that share started.
func (j job) dialShared(address string) (*qpactor.Conn, qpactor.Remote) {
	c := dialWith(j.newLoop(), address, qpactor.Handler{})
	var remote qpactor.Remote
	child.Check(remote.UnmarshalBinary(c.PrivateData()))
	return c, remote
}
