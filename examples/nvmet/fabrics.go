package main

// The types of fabrics command.
const (
	fabricsSetProperty = 0
	fabricsConnect     = 1
	fabricsGetProperty = 4
)

// The offsets of a controller's properties.
const (
	propertyCapabilities = 0x00 // CAP
	propertyVersion      = 0x08 // VS
	propertyConfig       = 0x14 // CC
	propertyState        = 0x1c // CSTS
)

// The fields of the property CAP, and its whole value.
const (
	capMaxDepth      = ioDepth - 1 // MQES, which counts from 0
	capReadyTimeout  = 15 << 24    // TO, in units of 500 ms
	capNVMCommandSet = 1 << 37     // CSS

	capabilities = capMaxDepth | capReadyTimeout | capNVMCommandSet
)

// version says that the target speaks NVMe 1.4.
const version = 1<<16 | 4<<8

func (q *queue) executeFabrics(cmd command) {
	kind := cmd.record[4] // FCTYPE
	isProperty := kind == fabricsGetProperty || kind == fabricsSetProperty
	switch {
	case kind == fabricsConnect:
		q.connect(cmd)
	case !isProperty || !q.isAdmin():
		q.complete(cmd.id(), statusInvalidOpcode)
	case q.controller == nil:
		q.complete(cmd.id(), statusOutOfSequence)
	case kind == fabricsGetProperty:
		q.getProperty(cmd)
	default:
		q.setProperty(cmd)
	}
}

// property returns the offset that a Property Get or Property Set names. It also reports whether
// the command gives the right size for that property. CAP has 8 bytes, and the others have 4.
func (c command) property() (offset uint32, sizeOK bool) {
	const fourBytes, eightBytes = 0, 1
	size := c.record[40] // ATTRIB
	offset = c.dword(11) // OFST
	if offset == propertyCapabilities {
		return offset, size == eightBytes
	}
	return offset, size == fourBytes
}

func (q *queue) getProperty(cmd command) {
	id := cmd.id()
	offset, sizeOK := cmd.property()
	if !sizeOK {
		q.complete(id, statusInvalidField)
		return
	}
	config, state := q.controller.properties()
	switch offset {
	case propertyCapabilities:
		q.completeWith(id, statusSuccess, capabilities)
	case propertyVersion:
		q.completeWith(id, statusSuccess, version)
	case propertyConfig:
		q.completeWith(id, statusSuccess, uint64(config))
	case propertyState:
		q.completeWith(id, statusSuccess, uint64(state))
	default:
		q.complete(id, statusInvalidField)
	}
}

// setProperty sets CC, which is the only property that a host may set. That is how the host enables
// the controller, resets it, or shuts it down.
func (q *queue) setProperty(cmd command) {
	id := cmd.id()
	offset, sizeOK := cmd.property()
	if !sizeOK || offset != propertyConfig {
		q.complete(id, statusInvalidField)
		return
	}
	c := q.controller
	config := cmd.dword(12)
	c.configure(config)
	if config&configEnable == 0 {
		// A reset drops the requests for asynchronous events, without completing them.
		q.unanswered -= q.heldEvents
		q.heldEvents = 0
	}
	finish := func(s status) {
		c.finishShutdown(s)
		q.complete(id, s)
	}
	// A shutdown makes the host's writes durable. A discovery controller has none.
	if config&configShutdown != 0 && !c.discovery {
		q.afterSync(finish)
	} else {
		finish(statusSuccess)
	}
}
