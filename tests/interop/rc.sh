#!/usr/bin/env bash
# Runs the RC examples against librdmacm's C tools, in guests on Soft-RoCE and on siw. In the siw
# guest, the embedded provider also meets the kernel's iWARP. With DRIVER=rxe or DRIVER=siw it tests
# only that driver.
source "$(dirname "$0")/lib.sh"

# pair PORT SERVER CLIENT: runs a server and then a client, each given as one string of words. Both
# must exit with status 0.
# shellcheck disable=SC2086
pair() { serve $2 && await_listener "$1" && client $3 && served; }

# both_roles PORT OURS THEIRS SERVER-OPTIONS CLIENT-OPTIONS: our tool serves the C client and then
# calls the C server. In each role it must print what the C tool printed in that role.
both_roles() {
  pair "$1" "$2 $4" "$3 $5" || fail "with our server" || return
  mv "$OUT/server" "$OUT/our-server" && mv "$OUT/client" "$OUT/c-client"
  pair "$1" "$3 $4" "$2 $5" || fail "with our client" || return
  diff "$OUT/server" "$OUT/our-server" && diff "$OUT/c-client" "$OUT/client"
}

# ours EXAMPLE: prints the command that runs the example on the provider $ON, or else on rdmacore.
ours() { echo "env RDMALOOP_PROVIDER=${ON:-rdmacore} $BIN/$1"; }

# cmatose_roles HOST OPTION...: runs cmatose against ucmatose in both roles.
cmatose_roles() {
  local host=$1 bind=
  shift
  [[ $host == *:* ]] && bind="-b $host"
  both_roles 7471 "$(ours cmatose)" ucmatose "$bind $*" "-s $host $*" && says client "data transfers complete"
}

# cmatose_roles_on_siw: ucmatose's server sends right behind its acceptance, and now and then that
# fails a siw client's dial, even ucmatose's own. Our server must never cause that, so the race is
# named only if our server has had its turn and passed.
cmatose_roles_on_siw() {
  cmatose_roles "$HOST" && return
  if [[ -e $OUT/our-server ]] && grep -q "CONNECT_ERROR, error: -22" "$OUT/client"; then
    echo "ucmatose sent before siw had read its acceptance" >"$OUT/siw-race"
  fi
  return 1
}

# cmatose_ends_alike OPTION...: a run that fails must give the C tool's output and exit status.
cmatose_ends_alike() {
  ucmatose "$@" >"$OUT/theirs"
  local theirs=$?
  $(ours cmatose) "$@" >"$OUT/ours"
  ((theirs == $? && theirs != 0)) || fail "the exit statuses differ, or are 0" || return
  diff "$OUT/theirs" "$OUT/ours"
}

# rping_roles COUNT SIZE: runs the two rpings against each other in both roles.
rping_roles() {
  both_roles 7174 "$(ours rping)" rping "-s -vV -S $2" "-c -a $HOST -vV -C $1 -S $2" &&
    says client "ping data: rdma-ping-$(($1 - 1)): " && says client.err "client DISCONNECT EVENT..."
}

hello_roles() {
  pair 7471 "$(ours hello) -listen :7471" "rdma_client -s $HOST" &&
    says client "rdma_client: end 0" && says server 'says ""' &&
    pair 7471 rdma_server "$(ours hello) -dial $HOST:7471" &&
    says server "rdma_server: end 0" && says client "$HOST:7471 says"
}

# echo_alone PROVIDER: echo with no arguments must choose PROVIDER by itself, and succeed.
echo_alone() {
  client env -u RDMALOOP_PROVIDER "$BIN/echo" && says client "provider  $1" && says client "all correct"
}

serve_raw_echo() { serve "$BIN/echo" -listen :7471 -raw "$@" && await_listener 7471; }
stop_echo() { kill -TERM "$SERVER" && served; }

# The server closes nothing until it is stopped, so only a reply can end rdma_client's wait.
echo_answers() {
  serve_raw_echo "$@" && client rdma_client -s "$HOST" && says client "rdma_client: end 0" && stop_echo
}

rc_qps() { rdma resource show qp | grep -c "type RC"; }
has_qps() { [[ $(rc_qps) != 0 ]]; }
has_no_qps() { [[ $(rc_qps) == 0 ]]; }

echo_takes_cmtime() {
  serve_raw_echo || return
  client cmtime -s "$HOST" -c 1000 &
  local cmtime=$!
  await has_qps # This proves that has_no_qps, below, would see QPs that were left.
  wait "$cmtime" && says client "disconnect" || return
  ! grep -iE "error|fail" "$OUT/client" "$OUT/client.err" || fail "cmtime lost connections" || return
  await has_no_qps
  stop_echo
}

# hasty_clients: the C clients disconnect before their device has acknowledged the last message. That
# is otherwise rare, but is the rule if they can preempt Soft-RoCE's work queue on its CPU.
hasty_clients() {
  local hasty="taskset 1 chrt --fifo 1"
  pair 7471 "$(ours hello) -listen :7471" "$hasty rdma_client -s $HOST" &&
    pair 7174 "$(ours rping) -s" "$hasty rping -c -a $HOST -C 2"
}

on_rxe() {
  check "rxe: echo with no arguments" echo_alone rdmacore
  LIMIT=60 check "rxe: cmatose and ucmatose, both roles, -c 200" cmatose_roles "$HOST" -c 200
  check "rxe: cmatose and ucmatose, both roles, IPv6" cmatose_roles "$HOST6" -c4
  check "rxe: cmatose and ucmatose, both roles, -m" cmatose_roles "$HOST" -mc4
  check "rxe: cmatose and ucmatose, both roles, -t and -a" cmatose_roles "$HOST" -t 0x20 -a 18
  check "rxe: cmatose ends as ucmatose does at a closed port" cmatose_ends_alike -s "$HOST" -p 7999
  check "rxe: rping -V, both roles" rping_roles 60 200
  check "rxe: rping -V, both roles, the largest ping" rping_roles 2 65535
  check "rxe: hello, rdma_client and rdma_server" hello_roles
  check "rxe: echo -raw answers rdma_client" echo_answers
  check "rxe: echo -raw -inline answers rdma_client" echo_answers -inline -size 64
  LIMIT=60 check "rxe: echo -raw takes cmtime -c 1000, and keeps no QP" echo_takes_cmtime
}

on_preemptible_rxe() {
  check "rxe: hello and rping end well if the client leaves before it acknowledges" hasty_clients
}

on_siw() {
  check "siw: echo with no arguments takes the embedded provider" echo_alone soft
  check "siw: cmatose and ucmatose, both roles" cmatose_roles_on_siw
  check "siw: cmatose ends as ucmatose does at a closed port" cmatose_ends_alike -s "$HOST" -p 7999
  check "siw: rping -V, both roles" rping_roles 60 200
  check "siw: hello, rdma_client and rdma_server" hello_roles
  check "siw: echo -raw answers rdma_client" echo_answers
  ON=soft check "soft against siw: cmatose and ucmatose, both roles, -c 4 -S 100000" \
    cmatose_roles "$HOST" -c 4 -S 100000
  ON=soft check "soft against siw: rping -V, both roles" rping_roles 60 200
  ON=soft check "soft against siw: rping -V, both roles, the largest ping" rping_roles 2 65535
  ON=soft check "soft against siw: hello, rdma_client and rdma_server" hello_roles
}

outside() {
  build echo cmatose rping hello
  [[ ${DRIVER:-rxe} != rxe ]] || guest on_rxe
  [[ ${DRIVER:-rxe} != rxe ]] || GUEST_BOOT="preempt=full workqueue.unbound_cpus=0" guest on_preemptible_rxe
  [[ ${DRIVER:-siw} != siw ]] || guest --siw on_siw
}

main "$@"
