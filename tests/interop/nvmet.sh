#!/usr/bin/env bash
# Attaches examples/nvmet with Linux's own NVMe host: on Soft-RoCE, on siw, and on the embedded
# provider against siw.
source "$(dirname "$0")/lib.sh"
source tests/interop/nvme-lib.sh
LIMIT=90 PORT=4420

# verify: writes all 16 MiB of the disk and reads them back. One half goes in blocks of mixed sizes.
# Blocks of 1 MiB get the other half to themselves, because fio cuts them short in a mixture.
verify() {
  client "${FIO[@]}" --filename="$DISK" --size=8m --rw=randwrite --iodepth=32 \
    --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
    --name=mixed --bssplit=4k/50:8k/10:20k/10:64k/10:256k/20 --name=largest --offset=8m --bs=1m &&
    grep -E "READ: .* io=16.0MiB" "$OUT/client"
}

# undisturbed: fails if the kernel's log shows a recovery. The host would otherwise hide a broken
# connection, by making another and repeating its commands.
undisturbed() {
  ! dmesg | grep -E 'nvme.*(error recovery|timeout|Reconnecting|failed)|I/O error' || fail "the host had to recover"
}

# in_place: fails if the target has said that it copies data, rather than registering the namespace.
in_place() { ! grep -F "will be copied" "$OUT/server.err"; }
contents() { dd if="$1" iflag=direct bs=1M status=none; }
# holds FILE: the disk must have the same bytes as FILE.
holds() { contents "$DISK" | cmp - "$1"; }
controller() { grep -lxF "$(nqn)" /sys/class/nvme/*/subsysnqn | sed 's|.*/\(.*\)/subsysnqn|/dev/\1|'; }

from_memory() {
  start_target -size 16 -loops 2 && in_place || return
  client nvme discover -t rdma -a "$HOST" -s "$PORT" "${IDENTITY[@]}" &&
    says client "subnqn:  $(nqn)" && says client "traddr:  $HOST" &&
    attach -l 0 && verify && contents "$DISK" >/tmp/before &&
    nvme reset "$(controller)" && holds /tmp/before && undisturbed && detach && stop_target
}

# Runs the target as an ordinary user who may lock less memory than the namespace has. The embedded
# provider pins nothing, so the limit has no effect there, and the flag -pin stands in for it.
under_the_limit() {
  local UNDER="prlimit --memlock=8388608 setpriv --reuid 65534 --regid 65534 --clear-groups" pin=()
  [[ ${RDMALOOP_PROVIDER:-} == soft ]] && pin=(-pin 7)
  start_target -size 16 "${pin[@]}" && says server.err "will be copied" &&
    attach -l 0 --nr-write-queues 2 && dmesg | grep "creating 4 I/O queues" &&
    verify && undisturbed && detach && stop_target
}

# Kills a target that serves a file, and starts another. The host's read then waits until it has
# reconnected. The file is on ext4, where Linux will not pin a file's pages for writing.
killed_and_restarted() {
  local file=/tmp/ext4/$PORT mark="the last block for $PORT"
  { head -c $((4 * 1024 * 1024 - 512)) /dev/urandom; printf %-512s "$mark"; } >/tmp/data
  start_target -file "$file" -size 4 && in_place && attach -c 1 -l 60 &&
    dd if=/tmp/data of="$DISK" oflag=direct conv=fsync bs=512K status=none && holds /tmp/data && undisturbed || return
  grep -qaF "$mark" <(contents /dev/ram0) || fail "the flush left the data in the page cache" || return
  kill -KILL "$SERVER"
  wait "$SERVER"
  start_target -file "$file" && holds /tmp/data &&
    dmesg | grep "Successfully reconnected" && detach && stop_target && cmp "$file" /tmp/data
}

# The host must not take two different files for one disk. It refuses the first attempt to connect
# to the second target just because of its controller id, so the check connects twice.
two_files_under_one_name() {
  local first name
  name=$(nqn)
  start_target -file /tmp/ext4/first -size 1 && attach -l 0 || return
  first=$SERVER
  serve "$BIN/nvmet" -listen "$HOST:4419" -nqn "$name" -file /tmp/ext4/second -size 1 && await_listener 4419 || return
  for _ in 1 2; do nvme connect -t rdma -a "$HOST" -s 4419 -n "$name" -l 0 "${IDENTITY[@]}"; done
  await logged "IDs don't match for shared namespace"
  nvme disconnect -n "$name" && kill "$first" && stop_target
}

logged() { dmesg | grep -F "$1"; }

# on_its_own NAME FUNCTION: runs a check with a new port, so that an earlier failure cannot affect it.
on_its_own() {
  PORT=$((PORT + 1))
  check "$1" with_kernel_log "$2"
}

# with_kernel_log FUNCTION: runs FUNCTION with an empty kernel log, and keeps the log if it fails.
with_kernel_log() {
  # The first attempt of a repeated check may have left a controller.
  nvme disconnect -n "$(nqn)" >/dev/null
  dmesg -C
  "$1" || { dmesg >"$OUT/dmesg"; false; }
}

checks() {
  on_its_own "$1: discovery, fio and a reset" from_memory
  on_its_own "$1: fio with 8 MiB of locked memory" under_the_limit
  on_its_own "$1: a file after kill -9" killed_and_restarted
}

prepare() {
  modprobe -a nvme-rdma ext4 && modprobe brd rd_nr=1 rd_size=32768 &&
    mkfs.ext4 -q /dev/ram0 && mkdir /tmp/ext4 && mount /dev/ram0 /tmp/ext4 || exit
  head -c 1 /dev/random >/dev/null # The embedded provider's keys would otherwise wait for entropy.
}

on_rxe() {
  prepare
  checks Soft-RoCE
  on_its_own "Soft-RoCE: two files under one name are not taken for one disk" two_files_under_one_name
}

on_siw() {
  prepare
  checks siw
  RDMALOOP_PROVIDER=soft checks "embedded against siw"
}

outside() {
  build nvmet
  GUEST_TIMEOUT=${GUEST_TIMEOUT:-200} guest on_rxe
  GUEST_TIMEOUT=${GUEST_TIMEOUT:-450} guest --siw on_siw
}

main "$@"
