//go:build linux

package cm

import (
	"errors"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/base"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/rc"
	"github.com/rdmaloop/rdmaloop/internal/provider/soft/sock"
)

// ownQP returns the QP that the id made, or nil if there is none or it has been closed.
func (i *id) ownQP() provider.QP {
	if i.madeQP == nil || i.madeQP.Closed() {
		return nil
	}
	return i.madeQP
}

func (i *id) NewQP(domain provider.PD, config provider.QPConfig) (made provider.QP, err error) {
	local := i.localAddr()
	err = i.whileOpen(func() error {
		pd := i.manager.base.FindPD(domain)
		switch {
		case pd == nil:
			return errs.Invalid("the PD is another device's")
		case !local.Addr.IsValid():
			return errs.Invalid("the id has no device until it has an address other than the wildcard")
		case i.ownQP() != nil:
			return errs.Invalid("the id has a QP already")
		case i.reliable() != (config.Type == provider.RC):
			return errs.Invalid("the QP's type does not suit the id's port space")
		}
		q, err := i.makeQP(pd, config, local)
		if err != nil {
			return err
		}
		i.madeQP = q
		made = q
		return nil
	})
	return made, err
}

// makeQP makes an RC QP in INIT, or a UD QP in RTS.
func (i *id) makeQP(pd *base.PD, config provider.QPConfig, local sock.LocalAddr) (base.Transport, error) {
	switch config.Type {
	case provider.RC:
		q, err := i.manager.rc.NewQP(pd, config)
		if err != nil {
			return nil, err
		}
		q.EnterInit()
		return q, nil
	case provider.UD:
		q, err := i.manager.ud.NewQP(pd, config, local)
		if err != nil {
			return nil, err
		}
		q.EnterRTS(i.qkey())
		return q, nil
	}
	return nil, fmt.Errorf("QP type %d: %w", config.Type, errors.ErrUnsupported)
}

// qpToConnect returns the id's own QP, or if it has none the QP with that number. It fails unless
// that QP can take a connection.
func (i *id) qpToConnect(number uint32) (*rc.QP, error) {
	found := i.ownQP()
	if found == nil {
		found = i.manager.base.FindQP(number)
	}
	if found == nil {
		return nil, errs.Invalid("the id has no QP, and soft0 has none numbered %d", number)
	}
	q, ok := found.(*rc.QP)
	if !ok {
		return nil, rc.ErrNotConnectable
	}
	return q, q.CheckConnectable()
}

func (i *id) QPAttr(state provider.QPState) (attr provider.QPAttr, mask provider.QPAttrMask, err error) {
	err = i.whileOpen(func() error {
		attr = provider.QPAttr{State: state, Port: base.Port}
		mask = provider.AttrState
		switch {
		case i.route.Device == nil || state < provider.StateInit || state > provider.StateRTS:
			return errs.Invalid("an id that has a device gives attributes for INIT, RTR and RTS")
		case state == provider.StateInit && i.reliable():
			attr.Access = provider.AccessRemote
			mask |= provider.AttrPKeyIndex | provider.AttrPort | provider.AttrAccess
		case state == provider.StateInit:
			attr.QKey = i.qkey()
			mask |= provider.AttrPKeyIndex | provider.AttrPort | provider.AttrQKey
		case state == provider.StateRTS:
			mask |= provider.AttrSendPSN
		}
		return nil
	})
	return attr, mask, err
}

// Establish always fails, because it answers a connect response, and iWARP has no such event.
func (i *id) Establish() error {
	return i.whileOpen(func() error {
		return errs.Invalid("iWARP connections are established without a connect response")
	})
}

// NotifyEstablished has nothing to do, because no data can arrive before the connection's event.
func (i *id) NotifyEstablished() error { return i.whileOpen(func() error { return nil }) }
