package pair

import (
	"context"
	"encoding/binary"
	"io"
	"net"

	"github.com/rdmaloop/rdmaloop/bench/internal/child"
	"github.com/rdmaloop/rdmaloop/qpactor"
)

// A batch fetches one small block from each page of the server's table.
const (
	batchBlocks    = 1024
	smallBlockSize = 64
	pageSize       = 4096
	batchSize      = batchBlocks * smallBlockSize

	// wordSize is the size of an offset or a counter in a request over TCP.
	wordSize = 8
)

// newTable returns the server's memory. Its blocks join to form a block with serversStamp.
func newTable() []byte {
	joined := newBlock(batchSize, serversStamp)
	table := make([]byte, batchBlocks*pageSize)
	for i := range batchBlocks {
		copy(table[i*pageSize:][:smallBlockSize], joined[i*smallBlockSize:])
	}
	return table
}

// batchReads fetches the blocks with one ReadBatch.
type batchReads struct{ job }

func (b batchReads) listen(on string) string { return b.share(on, newTable(), qpactor.AllowRead) }

func (b batchReads) dial(address string, callers []*caller) {
	c, remote := b.dialShared(address)
	data := newBlock(batchSize, 0)
	local := child.Must(c.Memory().Register(data, qpactor.AllowWrite))
	segments := make([]qpactor.Segment, batchBlocks)
	for i := range segments {
		segments[i] = qpactor.Segment{
			Local:  local.Buffer(0, batchSize).Slice(i*smallBlockSize, (i+1)*smallBlockSize),
			Remote: remote,
			Offset: uint64(i * pageSize),
		}
	}
	go callers[0].keepFetching(data, func() error { return c.ReadBatch(context.Background(), segments) })
}

// batchRequests fetches the blocks with one request over TCP, which lists their offsets.
type batchRequests struct{}

func (batchRequests) listen(on string) string {
	table := newTable()
	return tcpStack.serve(on, func(conn net.Conn) error {
		request := make([]byte, batchBlocks*wordSize)
		reply := make([]byte, batchSize)
		for {
			if _, err := io.ReadFull(conn, request); err != nil {
				return err
			}
			for i := range batchBlocks {
				offset := binary.BigEndian.Uint64(request[i*wordSize:])
				copy(reply[i*smallBlockSize:][:smallBlockSize], table[offset:])
			}
			if _, err := conn.Write(reply); err != nil {
				return err
			}
		}
	})
}

func (batchRequests) dial(address string, callers []*caller) {
	conn := tcpStack.connect(address)
	var request []byte
	for i := range batchBlocks {
		request = binary.BigEndian.AppendUint64(request, uint64(i*pageSize))
	}
	data := newBlock(batchSize, 0)
	go callers[0].keepFetching(data, func() error {
		child.Must(conn.Write(request))
		_, err := io.ReadFull(conn, data)
		return err
	})
}
