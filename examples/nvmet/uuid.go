package main

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
)

// uuid identifies a namespace. A host takes two namespaces with the same UUID to be the same disk.
type uuid [16]byte

// uuidFrom derives a UUID from seed. It has version 8, which leaves all the bits other than the
// version and the variant to the application.
func uuidFrom(seed []byte) uuid {
	sum := sha256.Sum256(seed)
	sum[6] = sum[6]&0x0f | 0x80 // The top four bits are the version.
	sum[8] = sum[8]&0x3f | 0x80 // The top two bits are the variant.
	return uuid(sum[:])
}

func (u *uuid) isZero() bool { return *u == uuid{} }

func (u *uuid) String() string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}

// Set parses the value of the flag -uuid.
func (u *uuid) Set(text string) error {
	digits, err := hex.DecodeString(strings.ReplaceAll(text, "-", ""))
	if err != nil || len(digits) != len(u) || uuid(digits) == (uuid{}) {
		return errors.New("a UUID has 32 hexadecimal digits, which are not all 0")
	}
	*u = uuid(digits)
	return nil
}
