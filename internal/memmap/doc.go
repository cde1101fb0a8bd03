// Package memmap tells how parts of this process's address space are mapped. It works on Linux only.
package memmap
