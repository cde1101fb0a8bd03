// Package softtest is what the tests of the embedded provider's packages share. An [End] is one
// side of a conversation through the provider, and a [Peer] plays another iWARP stack.
package softtest
