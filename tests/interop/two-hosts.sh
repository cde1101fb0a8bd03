#!/usr/bin/env bash
# Runs the rdmaloop command between two Soft-RoCE guests: selftest over a wire, and ping where the network is at fault.
source "$(dirname "$0")/lib.sh"

FAR=192.0.2.2

far_side() {
  "$BIN/rdmaloop" selftest --listen :7001 >/dev/null &
  "$BIN/rdmaloop" ping --listen "[$HOST6]:7002" >/dev/null &
  "$BIN/rdmaloop" ping --listen :7003 >"$WORK/responder" 2>&1 &
  for port in 7001 7002 7003; do await_listener $port; done
  touch "$WORK/ready"
  await test -e "$WORK/done"
}

selftest() { client "$BIN/rdmaloop" selftest $FAR:7001 --connections 8 --timeout 100s && says client "12 passed, 0 skipped"; }

# ping_fails WORDS ARGUMENT...
ping_fails() {
  ! "$BIN/rdmaloop" ping --json --count 1 "${@:2}" >"$OUT/client" && says client "$1"
}

# The far side keeps an MTU of 1500.
larger_mtu() {
  ip link set eth0 mtu 9000 && ping_fails '"failed_step": "latency"' $FAR:7003 --size 3000 --timeout 25s && says client MTU || return
  await grep -q '^served' "$WORK/responder"
  cp "$WORK/responder" "$OUT" && says responder MTU
}

near_side() {
  await test -e "$WORK/ready"
  LIMIT=150 check "selftest passes between two hosts" selftest
  check "ping names a port that is bound to another address" ping_fails "bound to another of its addresses" $FAR:7002
  LIMIT=60 check "both ends name MTUs that differ" larger_mtu
  touch "$WORK/done"
}

outside() {
  go build -ldflags=-w -o "$BIN/" ./cmd/rdmaloop || exit
  GUEST_TIMEOUT=${GUEST_TIMEOUT:-280} guest --peer far_side near_side
}

main "$@"
