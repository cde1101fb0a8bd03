#!/usr/bin/env bash
# Runs tests/fleet in two guests, one of which has had its device removed. Each must reach the other
# by falling back, over HTTP and over rpc. The device is Soft-RoCE, or with SIW=1 siw. See lib.sh
# for the other settings.
source "$(dirname "$0")/lib.sh"

LIMIT=90

# reach PEER [FLAG...]: runs fleet, and keeps its timings, which are shown even if it passes.
reach() {
  client "$BIN/fleet" -self "$HOST" -peer "$@" && cp "$OUT/client" "$WORK/figures.$HOST"
}

with_roce() {
  reach 192.0.2.2 && says client "provider: rdmacore" &&
    says client "{RDMA:0 TCP:1}" && says client "soft, fallback true"
}

# siw can talk to the peer's embedded provider, so a dial may end up on either RDMA or TCP.
with_iwarp() { reach 192.0.2.2 -tcp-port 7495 && says client "provider: rdmacore"; }

# without_device DEVICE [FLAG...]: removes the guest's device, and then reaches the first guest.
without_device() {
  unset RDMALOOP_PROVIDER
  rdma link del "$1" && reach 192.0.2.1 "${@:2}" && says client "provider: soft" && says client "{RDMA:0 TCP:1}"
}

on_rxe() { check "from Soft-RoCE to no device" with_roce; }
off_rxe() { check "from no device to Soft-RoCE" without_device rxe0; }
on_siw() { check "from siw to no device" with_iwarp; }
off_siw() { check "from no device to siw" without_device siw0 -tcp-port 7495; }

outside() {
  go build -ldflags=-w -o "$BIN/" ./tests/fleet || exit
  if [[ -n ${SIW:-} ]]; then guest --siw --peer off_siw on_siw; else guest --peer off_rxe on_rxe; fi
  cat "$WORK"/figures.*
}

main "$@"
