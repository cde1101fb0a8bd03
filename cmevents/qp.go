package cmevents

import (
	"cmp"
	"fmt"

	"github.com/rdmaloop/rdmaloop/internal/errs"
	"github.com/rdmaloop/rdmaloop/internal/handle"
	"github.com/rdmaloop/rdmaloop/internal/provider"
	"github.com/rdmaloop/rdmaloop/verbs"
)

// NewQP makes the QP that the connection manager drives for this id: an RC QP in INIT, which is
// ready for receives, or a UD QP in RTS. The PD must belong to [ID.Device]. If config.Type is zero,
// the id's port space decides it. Close the QP before the id.
func (id *ID) NewQP(pd *verbs.PD, config verbs.QPConfig) (*verbs.QP, error) {
	config.Type = cmp.Or(config.Type, id.qpType())
	if err := id.checkNewQP(pd, config.Type); err != nil {
		return nil, id.failed(opSetUpQP, err)
	}
	qp, err := id.channel.Load().stack.PublicQP(pd, config, id.createQP)
	if err != nil {
		return nil, id.failed(opSetUpQP, err)
	}
	id.hasQP.Store(true)
	return qp, nil
}

func (id *ID) checkNewQP(pd *verbs.PD, kind verbs.QPType) error {
	device := id.Device()
	switch {
	case pd == nil:
		return errs.Invalid("the PD is nil")
	case kind != id.qpType():
		return errs.Invalid("an id in port space %s takes a %s QP, not %s", id.space, id.qpType(), kind)
	case device != nil && device != pd.Device():
		return errs.Invalid("the PD belongs to %s, but the id to %s; make one from ID.Device", pd.Device(), device)
	}
	return nil
}

func (id *ID) createQP(pd provider.PD, config provider.QPConfig) (provider.QP, error) {
	qp, err := id.inner.NewQP(pd, config)
	return qp, withOrderHint(err, "an id takes one QP, once it has a device")
}

// adoptingID is the value in an ID's handle. A type of its own keeps AdoptQP out of the public API.
type adoptingID ID

// AdoptQP makes an existing QP, which is still in RESET, the id's own.
func (a *adoptingID) AdoptQP(qp *verbs.QP) error {
	id := (*ID)(a)
	adopter, _ := id.inner.(provider.QPAdopter)
	if err := adopter.AdoptQP(handle.Get[provider.QP](qp)); err != nil {
		return id.failed(opSetUpQP, err)
	}
	id.hasQP.Store(true)
	return nil
}

func (id *ID) qpType() verbs.QPType {
	if id.space.isDatagram() {
		return verbs.UD
	}
	return verbs.RC
}

// QPAttr returns the attributes and mask with which [verbs.QP.Modify] moves a QP into the given
// state. It is for a QP that the id does not own. Ask for INIT first, and for RTR and RTS once the
// peer's request or response has come.
func (id *ID) QPAttr(state verbs.QPState) (verbs.QPAttr, verbs.QPAttrMask, error) {
	attr, mask, err := id.inner.QPAttr(provider.QPState(state))
	if err != nil {
		return verbs.QPAttr{}, 0, id.failed(fmt.Sprintf("get QP attributes for %s", state),
			withOrderHint(err, "INIT needs a device, and RTR and RTS need the peer's request or response"))
	}
	return id.channel.Load().stack.PublicQPAttr(attr), verbs.QPAttrMask(mask), nil
}
