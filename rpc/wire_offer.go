package rpc

import (
	"encoding/binary"
	"errors"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

// This file encodes and parses the descriptors of an offer.

// deviceNumber is a client's name, within one session, for a device. A descriptor works only on the
// connections of its device. The first connection's device is 0, and without rails so is every
// other.
type deviceNumber uint32

// keySet describes a whole offer for one of the client's devices.
type keySet struct {
	device deviceNumber
	parts  []qpactor.Remote
}

// maxKeySets is the most sets in one message: one for each connection that a client keeps.
const maxKeySets = MaxRails + 1

func (k keySet) size() (total int) {
	for _, part := range k.parts {
		total += int(part.Length)
	}
	return total
}

func appendParts(b []byte, parts []qpactor.Remote) []byte {
	b = binary.BigEndian.AppendUint16(b, uint16(len(parts)))
	for _, part := range parts {
		b, _ = part.AppendBinary(b) // It never fails.
	}
	return b
}

// takeParts takes a list of descriptors off the front of the body.
func (f *frame) takeParts() ([]qpactor.Remote, error) {
	list, err := f.takeList(qpactor.RemoteSize, MaxOffer)
	if err != nil {
		return nil, err
	}
	parts := make([]qpactor.Remote, len(list)/qpactor.RemoteSize)
	for i := range parts {
		part := &parts[i]
		err := part.UnmarshalBinary(list[i*qpactor.RemoteSize:][:qpactor.RemoteSize])
		if err == nil && part.Length > maxPartSize {
			err = errors.New("it is 4 GiB or more")
		}
		if err != nil {
			return nil, violation("part %d of an offer: %w", i, err)
		}
	}
	return parts, nil
}

// appendKeySets encodes the list of the sets' devices, and then the parts of each set.
func appendKeySets(b []byte, sets []keySet) []byte {
	b = binary.BigEndian.AppendUint16(b, uint16(len(sets)))
	for _, set := range sets {
		b = binary.BigEndian.AppendUint32(b, uint32(set.device))
	}
	for _, set := range sets {
		b = appendParts(b, set.parts)
	}
	return b
}

// parseKeySets takes f.keys off the front of the body.
func (f *frame) parseKeySets() error {
	devices, err := f.takeList(numberSize, maxKeySets)
	if err != nil {
		return err
	}
	f.keys = make([]keySet, len(devices)/numberSize)
	for i := range f.keys {
		set := &f.keys[i]
		set.device = deviceNumber(binary.BigEndian.Uint32(devices[i*numberSize:]))
		set.parts, err = f.takeParts()
		if err != nil {
			return err
		}
		if set.size() != f.keys[0].size() {
			return errUnequalKeys
		}
	}
	return nil
}

var errUnequalKeys = violation("an offer whose length differs from one device to another")
