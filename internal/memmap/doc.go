// Package memmap tells how parts of this process's address space are mapped, as /proc/self/maps
// shows them. It works on Linux only.
package memmap
