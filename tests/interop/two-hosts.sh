#!/usr/bin/env bash
# Runs programs between two Soft-RoCE guests: selftest, and the cases that only a real network
# shows, such as unequal MTUs and reordered packets. The guests keep in step through files in $WORK.
source "$(dirname "$0")/lib.sh"

FAR=192.0.2.2

far_side() {
  # Soft-RoCE fails a QP that sends while a qdisc is being added, so netem is added first.
  tc qdisc add dev eth0 root netem
  "$BIN/rdmaloop" selftest --listen :7001 >/dev/null &
  "$BIN/rdmaloop" ping --listen "[$HOST6]:7002" >/dev/null &
  "$BIN/echo" -listen :7003 >/dev/null 2>&1 &
  "$BIN/released" -listen :7004 >/dev/null 2>&1 &
  "$BIN/echo" -listen :7005 -raw -size 3000 >"$WORK/raw-server" 2>&1 &
  "$BIN/cmatose" -p 7006 -c 16 -C 1 >/dev/null &
  for port in {7001..7006}; do await_listener "$port"; done
  touch "$WORK/ready"
  await test -e "$WORK/reorder"
  tc qdisc change dev eth0 root netem delay 200ms reorder 50%
  touch "$WORK/reordering"
  await test -e "$WORK/done"
}

selftest() {
  client "$BIN/rdmaloop" selftest $FAR:7001 --connections 8 --timeout 100s && says client "12 passed, 0 skipped"
}

other_address() {
  ! "$BIN/rdmaloop" ping --json --count 1 $FAR:7002 >"$OUT/client" &&
    says client "bound to another of its addresses"
}

# echoes PROGRAM PORT SIZE [FLAG]: an echo client must get its messages back from the far side.
echoes() { client "$BIN/$1" -dial "$FAR:$2" -conns 1 -count 3 -size "${@:3}" && says client "all correct"; }

release_keeps_its_mtu() { echoes released 7003 1000 && echoes echo 7004 1000; }

raw_names_mtu() { ! echoes echo 7005 3000 -raw && await grep -q MTU "$WORK/raw-server"; }

near_side() {
  await test -e "$WORK/ready"
  LIMIT=150 check "selftest passes between two hosts" selftest
  check "ping names a port that is bound to another address" other_address
  ip link set eth0 mtu 9000 # The far side keeps 1500.
  check "managed ends agree on the smaller MTU" echoes echo 7003 20000
  check "small messages pass across unequal MTUs to and from the release" release_keeps_its_mtu
  check "a raw server names MTUs that differ" raw_names_mtu
  ip link set eth0 mtu 1500
  touch "$WORK/reorder"
  await test -e "$WORK/reordering"
  check "a raw close that overtakes the last acknowledgements is clean" \
    client "$BIN/cmatose" -s $FAR -p 7006 -c 16 -C 1
  touch "$WORK/done"
}

outside() {
  local release
  build echo cmatose
  go build -ldflags=-w -o "$BIN/" ./cmd/rdmaloop || exit
  release=$(scripts/release) &&
    go build -C "$release" -buildvcs=false -ldflags=-w -o "$BIN/released" ./examples/echo || exit
  GUEST_TIMEOUT=${GUEST_TIMEOUT:-280} guest --peer far_side near_side
}

main "$@"
