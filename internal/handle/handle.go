// Package handle lets a public type carry the internal object behind it, so
// that a higher layer can reach that object and users cannot.
//
// The public type embeds Of through an unexported alias:
//
//	type qpHandle = handle.Of[provider.QP]
//	type QP struct{ qpHandle }
package handle

// Of holds the internal object of the public type that embeds it.
type Of[T any] struct{ inner T }

// To returns a handle on inner, for a public type to embed.
func To[T any](inner T) Of[T] { return Of[T]{inner: inner} }

func (h *Of[T]) get() T { return h.inner }

// Get returns the internal object of a public value.
func Get[T any](public interface{ get() T }) T { return public.get() }
