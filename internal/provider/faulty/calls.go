package faulty

import "sync/atomic"

// Call is a point at which a [Hook] can inject a failure.
type Call string

// These are the provider's methods that can fail. A call that a hook fails has no effect, except
// that Leave and Close do their work first.
const (
	ListDevices     Call = "list devices"
	QueryPort       Call = "query port"
	NewEventChannel Call = "create CM channel"
	NextEvent       Call = "get CM event"
	NewID           Call = "create id"
	SetOption       Call = "set option"
	Bind            Call = "bind"
	Listen          Call = "listen"
	ResolveAddr     Call = "resolve address"
	ResolveRoute    Call = "resolve route"
	Connect         Call = "connect"
	Accept          Call = "accept"
	Reject          Call = "reject"
	InitQPAttr      Call = "get QP attributes"
	Establish       Call = "establish"
	Notify          Call = "notify"
	Disconnect      Call = "disconnect"
	Migrate         Call = "migrate"
	Join            Call = "join"
	Leave           Call = "leave"
	NewPD           Call = "create PD"
	Register        Call = "register memory"
	NewAH           Call = "create AH"
	NewCompChannel  Call = "create completion channel"
	NextCQEvent     Call = "get CQ event"
	NewCQ           Call = "create CQ"
	Arm             Call = "arm CQ"
	Poll            Call = "poll CQ"
	NewAsyncQueue   Call = "subscribe to async events"
	NextAsyncEvent  Call = "get async event"
	NewSRQ          Call = "create SRQ"
	SetSRQLimit     Call = "set SRQ limit"
	NewQP           Call = "create QP"
	ModifyQP        Call = "modify QP"
	QueryQP         Call = "query QP"
	Attach          Call = "attach"
	Detach          Call = "detach"
	PostSend        Call = "post send"
	PostRecv        Call = "post receive"
	// Close stands for the Close method of every kind of object.
	Close Call = "close"
)

// These are the results of the CM's asynchronous calls. Failing one turns its event into the
// matching error event.
const (
	AddrResult  Call = "address result"
	RouteResult Call = "route result"
	JoinResult  Call = "join result"
)

// Hook returns the error with which a call fails, or nil. It runs on the caller's goroutine, must
// not use the provider, and may block only in a call that package provider allows to be slow.
type Hook func(Call) error

// SetHook replaces the hook. Nil means none.
func (p *Provider) SetHook(hook Hook) { p.hook.Store(&hook) }

// FailNth sets a hook that fails only the nth occurrence of call from now, counting from 1. The
// func that it returns reports whether the nth has come.
func (p *Provider) FailNth(call Call, n int, err error) (failed func() bool) {
	var seen atomic.Int64
	p.SetHook(func(c Call) error {
		if c == call && seen.Add(1) == int64(n) {
			return err
		}
		return nil
	})
	return func() bool { return seen.Load() >= int64(n) }
}

// fault returns the error that the hook has for call, or nil.
func (p *Provider) fault(call Call) error {
	if hook := p.hook.Load(); hook != nil && *hook != nil {
		return (*hook)(call)
	}
	return nil
}
