package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/rdmaloop/rdmaloop/verbs"
)

// formatV1 is the first field of the parameters: the letters "MQP" and a version.
const formatV1 = 0x4d515001

// params is what a QP must know of its peer. The fields are sent in this order, big-endian.
type params struct {
	Format uint32
	// QPNumber names the QP, and PSN is the sequence number of its first packet.
	QPNumber, PSN uint32
	MTU           uint16
	// InfiniBand finds the port by its LID, and RoCE finds it by its GID.
	LID uint16
	GID verbs.GID
}

func (p params) String() string {
	return fmt.Sprintf("QP %d, PSN %#06x, MTU %d, LID %d, GID %s", p.QPNumber, p.PSN, p.MTU, p.LID, p.GID)
}

// connectTCP makes the TCP connection to the peer, by dialling it or by waiting for it to dial.
func connectTCP(listen, dial string, timeout time.Duration) (net.Conn, error) {
	if dial != "" {
		return net.DialTimeout("tcp", dial, timeout)
	}
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	fmt.Println("listening on", listener.Addr())
	return listener.Accept()
}

// swap sends the local parameters, and returns the peer's.
func swap(conn io.ReadWriter, local params) (params, error) {
	if err := binary.Write(conn, binary.BigEndian, local); err != nil {
		return params{}, fmt.Errorf("swap QP parameters: %w", err)
	}
	var peer params
	if err := binary.Read(conn, binary.BigEndian, &peer); err != nil {
		return params{}, fmt.Errorf("swap QP parameters: %w", err)
	}
	if peer.Format != formatV1 {
		return params{}, fmt.Errorf("swap QP parameters: the peer is not this version of manualqp; "+
			"it began with %#08x", peer.Format)
	}
	return peer, nil
}

// barrier returns once the peer has called barrier too.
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
