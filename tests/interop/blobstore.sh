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

# add_device NUMBER: adds the Soft-RoCE device of that number. rxe0 is on eth0, and rxe1 on eth1.
add_device() { rdma link add "rxe$1" type rxe netdev "eth$1"; }

# carries DEVICE: waits until DEVICE has received 2 MiB more, which only blocks amount to.
carries() {
  local counter=/sys/class/infiniband/$1/ports/1/hw_counters/rcvd_pkts before
  before=$(<"$counter") || return
  until (($(<"$counter") > before + 2048)); do sleep 0.1; done
}

# loses_device NUMBER: deletes that device while a client stripes over both, and adds it again. The
# client dials rxe0's address, so its main connection begins there. No call may be cut short.
loses_device() {
  serve "$BIN/blobstore" -listen :7492 -capacity $((8 << 20)) && await grep -q listening "$OUT/server"
  "$BIN/blobstore" -dial "$HOST:7492" -rails 2 -size 1048576 -for 12s >"$OUT/client" 2>"$OUT/client.err" &
  local client_pid=$!
  await grep -qs stored "$OUT/client"
  carries rxe0 && carries rxe1 && rdma link delete "rxe$1" || return
  carries "rxe$((1 - $1))" && add_device "$1" && carries "rxe$1" || return
  wait $client_pid || fail "the client exited with status $?" || return
  says client "2 rails at the end; $((2 - $1)) connections lost" && says client " 0 calls cut short, 0 lost" || return
  kill "$SERVER" && served
}

two_devices() {
  ip link add eth1 up type dummy && ip address add 198.51.100.1/24 dev eth1 && add_device 1
  LIMIT=60 check "Soft-RoCE: two rails, and the second device is deleted and comes back" loses_device 1
  LIMIT=60 check "Soft-RoCE: two rails, and the first device is deleted and comes back" loses_device 0
}

# checks STACK MIB: runs all checks, with blocks of up to MIB MiB. A guest is slow, and gets smaller
# blocks.
checks() {
  check "$1: both sides in one process" in_one_process
  LIMIT=90 check "$1: blocks of 4 KiB to $2 MiB" sizes $(($2 << 20))
  LIMIT=60 check "$1: a graceful restart" restart TERM
  LIMIT=60 check "$1: a crash and a restart" restart KILL
}

on_rxe() { checks Soft-RoCE 4; two_devices; }
on_siw() { checks siw 4; }

outside() {
  build blobstore
  RDMALOOP_PROVIDER=soft checks embedded 16
  guest on_rxe
  guest --siw on_siw
}

main "$@"
