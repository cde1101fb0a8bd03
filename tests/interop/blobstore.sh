#!/usr/bin/env bash
# Runs examples/blobstore on the embedded provider, on Soft-RoCE and on siw. See lib.sh for the
# settings.
source "$(dirname "$0")/lib.sh"

ADDRESS=$HOST:7491

# start_server CAPACITY: starts a server that stores up to CAPACITY bytes.
start_server() {
  serve "$BIN/blobstore" -listen "$ADDRESS" -capacity "$1" && await grep -q listening "$OUT/server"
}

in_one_process() { client "$BIN/blobstore" && says client MB/s; }

# sizes LARGEST: runs a client for each of three block sizes, up to LARGEST bytes.
sizes() {
  start_server $((8 * $1)) || return
  for size in 4096 262144 "$1"; do
    client "$BIN/blobstore" -dial "$ADDRESS" -size "$size" -for 100ms &&
      says client "0 calls cut short, 0 lost" || return
  done
  kill "$SERVER" && served
}

# restart SIGNAL: ends the server with SIGNAL while a client runs, and starts another. The client
# must store its blocks again and succeed.
restart() {
  start_server $((8 << 20)) || return
  client "$BIN/blobstore" -dial "$ADDRESS" -size 262144 -for 2s &
  local client_pid=$!
  await grep -qs stored "$OUT/client"
  kill "-$1" "$SERVER"
  if [[ $1 == KILL ]]; then wait "$SERVER"; else served || return; fi
  start_server $((8 << 20)) && wait $client_pid && says client "put the lost blocks again" || return
  [[ $1 == KILL ]] || says client " 0 calls cut short" || return
  kill "$SERVER" && served
}

# The rails run between two guests, which each have rxe0 on the interface rail0 and rxe1 on rail1. The
# far one serves, and runs the commands that the near one leaves in $WORK/order.
FAR=10.0.0.2
RAIL_SIZES=(32768 262144 1048576)

add_device() { rdma link add "rxe$1" type rxe netdev "rail$1"; }
delete_device() { rdma link delete "rxe$1"; }

# add_rails: makes both interfaces on the guests' one link. A device on that link itself would claim
# their addresses, and so is deleted.
add_rails() {
  local number
  modprobe macvlan && delete_device 0 || return
  # The interfaces share a wire, and must not answer ARP for each other.
  echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
  for number in 0 1; do
    ip link add "rail$number" link eth0 up type macvlan &&
      ip address add "10.0.$number.${HOST##*.}/24" dev "rail$number" && add_device $number || return
  done
}

far_side() {
  local order
  add_rails
  "$BIN/blobstore" -listen :7492 -capacity $((16 << 20)) >"$WORK/far" 2>&1 &
  until [[ -e $WORK/done ]]; do
    if [[ -e $WORK/order ]]; then
      read -ra order <"$WORK/order" && "${order[@]}" && rm "$WORK/order"
    fi
    sleep 0.3
  done
}

# afar COMMAND...: runs COMMAND in the far guest, and waits until it has succeeded.
afar() { echo "$*" >"$WORK/next" && mv "$WORK/next" "$WORK/order" && await test ! -e "$WORK/order"; }

# carries DEVICE: waits until DEVICE has received 512 more packets, which only blocks amount to.
carries() {
  local counter=/sys/class/infiniband/$1/ports/1/hw_counters/rcvd_pkts before
  before=$(<"$counter") || return
  until (($(<"$counter") > before + 512)); do sleep 0.3; done
}

# connected DEVICE COUNT: waits until each client has COUNT connections on DEVICE. Each look takes
# much of the guest's one CPU, so it looks seldom.
connected() {
  until (($(rdma resource show qp link "$1/1" | grep -c 'type RC.*state RTS') == $2 * ${#RAIL_SIZES[@]})); do
    sleep 1
  done
}

# rails: deletes first the server's second device, and then the clients' first, on which their main
# connections are. Each comes back. The clients' blocks are copied, have one key, or have two.
rails() {
  local size pid pids=()
  await grep -qs listening "$WORK/far"
  SECONDS=0
  for size in "${RAIL_SIZES[@]}"; do
    "$BIN/blobstore" -dial $FAR:7492 -rails 2 -size "$size" -for 50s >"$OUT/$size" 2>&1 &
    pids+=($!)
  done
  connected rxe1 1 && carries rxe0 && carries rxe1 || return
  afar delete_device 1 && connected rxe1 0 && carries rxe0 || return
  afar add_device 1 && connected rxe1 1 && carries rxe1 || return
  delete_device 0 && connected rxe1 2 && carries rxe1 || return
  add_device 0 && connected rxe0 1 && carries rxe0 || return
  echo "both devices were back after $SECONDS s of the clients' 50"
  for pid in "${pids[@]}"; do wait "$pid" || fail "a client exited with status $?" || return; done
  for size in "${RAIL_SIZES[@]}"; do
    says "$size" "2 rails at the end; 3 connections lost" && says "$size" " 0 calls cut short, 0 lost" || return
  done
}

near_side() {
  add_rails
  LIMIT=110 check "Soft-RoCE: two rails, while a device at each end is deleted and comes back" rails
  touch "$WORK/done"
}

# checks STACK MIB: runs all checks, with blocks of up to MIB MiB. A guest is slow, and gets smaller
# blocks.
checks() {
  check "$1: both sides in one process" in_one_process
  LIMIT=90 check "$1: blocks of 4 KiB to $2 MiB" sizes $(($2 << 20))
  LIMIT=60 check "$1: a graceful restart" restart TERM
  LIMIT=60 check "$1: a crash and a restart" restart KILL
}

on_rxe() { checks Soft-RoCE 4; }
on_siw() { checks siw 4; }

outside() {
  build blobstore
  RDMALOOP_PROVIDER=soft checks embedded 16
  guest on_rxe
  guest --peer far_side near_side
  guest --siw on_siw
}

main "$@"
