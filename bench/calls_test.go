package main

import "testing"

func TestCalls(t *testing.T) { assertEveryRowHasFigures(t, "-parts", "rpc") }
