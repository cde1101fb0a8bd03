package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/rdmaloop/rdmaloop/qpactor"
)

var errNoAdmission = fmt.Errorf("the session was not admitted within Conn.HandshakeTimeout: %w", os.ErrDeadlineExceeded)

var errLeftEarly = errors.New("the server shut down before it had admitted the session")

// presentCredential sends the credential, if the server has asked for one, and waits for the
// server's decision.
func (s *clientSession) presentCredential(ctx context.Context, conn *qpactor.Conn) error {
	if !s.features.has(featureSessions | featureCredential) {
		return nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, inEffect(s.client.config.Conn.HandshakeTimeout), errNoAdmission)
	defer cancel()
	credential, err := s.getCredential(ctx)
	if err != nil {
		return fmt.Errorf("ClientConfig.Credential: %w", err)
	}
	err = sender{conn: conn, wait: ctx}.send(&frame{kind: kindCredential, body: credential})
	if isMessagesFault(err) {
		return fmt.Errorf("send the credential: %w", err)
	}
	select {
	case <-s.admitted:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-s.retired:
		s.client.mu.Lock()
		defer s.client.mu.Unlock()
		return cmp.Or(s.cause, errLeftEarly)
	}
}

func (s *clientSession) getCredential(ctx context.Context) ([]byte, error) {
	get := s.client.config.Credential
	if get == nil {
		return nil, nil
	}
	credential, err := get(ctx, s.peer)
	if err == nil && len(credential) > MaxCredential {
		err = fmt.Errorf("%w: it gave %d bytes, and the limit is %d", qpactor.ErrTooLarge, len(credential), MaxCredential)
	}
	return credential, err
}
