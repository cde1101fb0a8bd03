// Package bufpool provides the buffers that hold messages.
//
// A registered [Buffer] comes from a [Pool], which cuts it from a slab: one mapping outside Go's
// heap, with one registration. Each slab is charged to the pool's [Budgets]. A plain buffer, from
// [Plain], is ordinary memory for data that has to wait. Buffers of either kind come in size
// classes.
//
// The library returns a buffer with [Buffer.Put], unless it has lent the buffer to a user. A lent
// buffer returns by itself, once its owner has released it and its last hold has been dropped: see
// loan.go.
package bufpool
