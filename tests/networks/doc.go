// Package networks tests what lies between a program and its peers: addresses, names, and the
// embedded provider's sockets.
package networks
