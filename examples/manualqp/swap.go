package main

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// formatV1 starts the parameters: "MQP" and a version.
const formatV1 = 0x4d515001

// params is what a QP must know of its peer. It travels as it is, big-endian.
type params struct {
	Format   uint32
	QP, PSN  uint32
	MTU, LID uint16
	GID      verbs.GID
}

func (p params) String() string {
	return fmt.Sprintf("QP %d, PSN %#06x, MTU %d, LID %d, GID %s", p.QP, p.PSN, p.MTU, p.LID, p.GID)
}

func swap(conn io.ReadWriter, local params) (peer params, err error) {
	if err = binary.Write(conn, binary.BigEndian, local); err == nil {
		err = binary.Read(conn, binary.BigEndian, &peer)
	}
	switch {
	case err != nil:
		return peer, fmt.Errorf("swap QP parameters: %w", err)
	case peer.Format != formatV1:
		return peer, fmt.Errorf("swap QP parameters: the peer is not this version of manualqp; it began with %#08x", peer.Format)
	}
	return peer, nil
}

// barrier returns once the peer has reached it too.
func barrier(conn io.ReadWriter) error {
	token := []byte{1}
	_, err := conn.Write(token)
	if err == nil {
		_, err = io.ReadFull(conn, token)
	}
	if err != nil {
		return fmt.Errorf("wait for the peer over TCP: %w; see its output", err)
	}
	return nil
}
