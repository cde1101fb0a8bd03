package main

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
)

// uuid is what a host knows a namespace by. It takes two that have the same for one disk.
type uuid [16]byte

// uuidFrom makes a UUID of version 8, whose other bits are ours to choose.
func uuidFrom(seed []byte) uuid {
	sum := sha256.Sum256(seed)
	sum[6], sum[8] = sum[6]&0x0f|0x80, sum[8]&0x3f|0x80
	return uuid(sum[:])
}

func (u *uuid) String() string {
	return fmt.Sprintf("%x-%x-%x-%x-%x", u[:4], u[4:6], u[6:8], u[8:10], u[10:])
}

// Set reads the value of a flag.
func (u *uuid) Set(text string) error {
	digits, err := hex.DecodeString(strings.ReplaceAll(text, "-", ""))
	if err != nil || len(digits) != len(u) || uuid(digits) == (uuid{}) {
		return errors.New("a UUID has 32 hexadecimal digits, which are not all 0")
	}
	*u = uuid(digits)
	return nil
}
