package qpactor

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/rdmaloop/rdmaloop/internal/reactor"
	"github.com/rdmaloop/rdmaloop/loop"
	"github.com/rdmaloop/rdmaloop/qpactor/internal/lifecycle"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// This file follows an actor from the request that it end to its OnClose, in that order. The rules
// and the stages are in package lifecycle.

// Stage is how far an actor has got between its handshake and its OnClose. It is meant to be
// printed, to learn why an actor has not closed yet. The architecture page lists the stages.
type Stage uint8

// String names the stage.
func (s Stage) String() string { return lifecycle.Stage(s).String() }

// ask asks the actor to end gracefully. Any goroutine may call it.
func (c *core) ask(intent lifecycle.Intent) {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.askLocked(intent, nil)
}

// askLocked raises the intent, for the reactor to act on. Later sends are refused. Their error
// gives the actor's cause. If the actor has no cause, the error gives why instead, which may be
// nil. why never reaches OnClose.
func (c *core) askLocked(intent lifecycle.Intent, why error) {
	c.life.Ask(intent)
	c.refuseSendsLocked(why)
	if intent >= lifecycle.Close {
		// OnClose waits behind the messages that have arrived, so a pause must not outlast this.
		c.inbox.paused = false
		c.wakeIfDeliverableLocked()
	}
	c.scheduleReviewLocked()
}

// closeIdleLocked closes gracefully an actor that has been idle for its IdleTimeout.
func (c *core) closeIdleLocked(limit time.Duration) {
	c.life.SetCause(fmt.Errorf("%w for %v (Config.IdleTimeout)", ErrIdle, limit))
	c.askLocked(lifecycle.Close, nil)
}

// userAbort is the public Abort. It ignores an error with which this very actor refused a send, so
// that aborting on any failed send never spoils a graceful close.
func (c *core) userAbort(cause error) {
	c.actor.Lock()
	first := c.firstRefusal
	latest := c.room.Refusal()
	c.actor.Unlock()
	// errors.Is can run the user's code, so the lock must not be held here.
	isOwnRefusal := first != nil && (errors.Is(cause, first) || errors.Is(cause, latest))
	if !isOwnRefusal {
		c.abort(abortedBy(cause))
	}
}

// abort asks the actor to end at once. Any goroutine may call it.
func (c *core) abort(cause error) {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.abortLocked(cause)
}

func (c *core) abortLocked(cause error) {
	if c.life.Abort(cause) {
		c.askLocked(lifecycle.Abort, nil)
	}
}

// isDoomed reports whether the teardown has begun or is about to. Any goroutine may call it.
func (c *core) isDoomed() bool {
	c.actor.Lock()
	defer c.actor.Unlock()
	return c.life.IsDoomed()
}

// stop begins the teardown or, if that has begun, moves it on. A nil cause does not mean that the
// end was clean. It means only that the caller has none to add: an earlier cause stays, and the
// teardown may still find one. Reactor only.
func (c *core) stop(cause error) {
	c.actor.Lock()
	first := c.life.Stop(cause)
	if first {
		c.refuseSendsLocked(nil)
		// Replies no longer hold back the handler.
		c.wakeIfDeliverableLocked()
	}
	c.actor.Unlock()
	if first {
		c.transport.beginTeardown()
		c.opening.end()
	}
	if c.steps == 0 {
		c.transport.continueTeardown()
	}
}

// enter moves the teardown on to a stage. Reactor only.
func (c *core) enter(stage lifecycle.Stage) {
	c.actor.Lock()
	defer c.actor.Unlock()
	c.life.Enter(stage)
}

// flushQP moves the QP to the error state, which fails only if the device has gone. It may block.
func (c *core) flushQP() {
	_ = c.link.QP.Modify(verbs.QPAttr{State: verbs.StateError}, verbs.AttrState)
}

// destroyQP destroys the QP, if there is one. It then runs closeRest, unless that is nil, on a
// lane if the id's calls may block. Last it runs reclaim on the reactor. Reactor only.
func (c *core) destroyQP(closeRest, reclaim func()) {
	c.enter(lifecycle.Draining)
	if c.link != nil {
		c.link.Drain(closeRest, reclaim)
		return
	}
	c.reactor.Lanes.Blocking.Go(func() {
		if closeRest != nil {
			closeRest()
		}
		c.reactor.Post(reclaim)
	})
}

// settleCauseLocked fixes the cause once the QP is gone, and makes later refusals name it. It
// returns the error for all work that is left unfinished.
func (c *core) settleCauseLocked() (unfinished error) {
	closed := &closedError{cause: c.life.SettleCause()}
	if closed.cause != nil {
		c.room.Refuse(c.transport.refusalFor(closed))
	}
	return closed
}

// finishTeardown leaves the rest to the actor's callbacks. By now the QP is gone, and every
// operation has its result. Reactor only.
func (c *core) finishTeardown() {
	if c.device != nil {
		c.device.Release()
	}
	c.actor.Lock()
	defer c.actor.Unlock()
	// reclaim has usually settled the cause already, but a connection that hands its id over skips
	// reclaim.
	_ = c.life.SettleCause()
	c.life.Enter(lifecycle.Delivering)
	if c.life.OwesClose() {
		c.releaseEarlyTasksLocked()
	}
	c.tasks.beforeOpen = nil
	runsOnClose := c.life.OwesClose() && c.hasOnClose
	if runsOnClose || !c.actor.Idle() || !c.allDeliveredLocked() {
		c.actor.Wake()
		return
	}
	// None of the user's code is left to run, so the actor needs no worker to end.
	c.sealLocked()
	c.life.Enter(lifecycle.Closed)
	c.inbox.shrink()
	c.unlocked(c.reportAndLeave)
}

func (c *core) allDeliveredLocked() bool { return c.inbox.waiting() == 0 && c.tasks.results == 0 }

func (c *core) sealLocked() {
	c.life.Enter(lifecycle.Sealed)
	c.actor.Seal()
	c.timers.StopAll()
}

// closeIfDueLocked ends each run of an actor that is torn down. It runs OnClose once no message
// and no task is left.
func (c *core) closeIfDueLocked() {
	if c.life.Stage() == lifecycle.Delivering && c.allDeliveredLocked() {
		// Sealing earlier could refuse the task with which a paused handler resumes. Sealing only
		// when no task is left might never happen, since a task can queue another for ever.
		c.sealLocked()
	}
	if c.life.Stage() != lifecycle.Sealed || c.actor.Tasks() > 0 {
		return
	}
	c.life.Enter(lifecycle.Closed)
	c.inbox.shrink()
	c.actor.BeginCallback()
	c.reportAndLeave()
	c.actor.EndCallback()
}

// reportAndLeave reports the end of an actor that has closed, and takes it off its loop.
func (c *core) reportAndLeave() {
	c.actor.Lock()
	cause := c.life.Cause()
	owesClose := c.life.OwesClose()
	c.actor.Unlock()
	if owesClose {
		c.transport.onClose(cause)
	}
	// If OnClose panics, Crashed does this.
	c.leaveLoop()
}

func (c *core) leaveLoop() {
	c.transport.leaveLimits()
	c.reactor.Leave((*coreMember)(c))
}

// closeLevel returns the level at which to log an actor's end.
func closeLevel(ending reactor.Ending) zapcore.Level {
	switch ending {
	case reactor.EndClean, reactor.EndIdle:
		return zap.DebugLevel
	case reactor.EndAborted, reactor.EndReset:
		return zap.InfoLevel
	default:
		return zap.WarnLevel
	}
}

// coreMember is the core as a member of its loop, which the loop's shutdown ends.
type coreMember core

// Shutdown closes the actor gracefully if the user has been given it, and otherwise aborts it. A
// connection that has been accepted is allowed to open before it closes, because its peer may have
// begun to send.
func (m *coreMember) Shutdown() {
	c := (*core)(m)
	c.actor.Lock()
	defer c.actor.Unlock()
	if c.life.OwesClose() {
		c.askLocked(lifecycle.Close, nil)
	} else {
		c.abortLocked(loop.ErrClosed)
	}
}

// Abort ends the actor when the shutdown's deadline has passed.
func (m *coreMember) Abort(cause error) { (*core)(m).abort(abortedBy(cause)) }
