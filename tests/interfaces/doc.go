// Package interfaces tests endpoints, multicast members, listeners and connections while their
// network interface comes and goes. The tests run in a network namespace of their own, or in the
// guest on a VLAN above its device.
package interfaces
