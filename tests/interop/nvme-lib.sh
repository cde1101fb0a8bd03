# shellcheck shell=bash
# Drives Linux's NVMe host against examples/nvmet. Source it after lib.sh. Each function acts on the
# target at $PORT.

IDENTITY=(--hostnqn nqn.2026-01.com.example:host --hostid 11111111-2222-3333-4444-555555555555)
# With these options fio bypasses the page cache, and starts quickly under emulation.
# shellcheck disable=SC2034 # The scripts that source this file use it.
FIO=(fio --thread --direct=1 --ioengine=libaio --clocksource=clock_gettime --disk_util=0 --eta=never)

nqn() { echo "nqn.2026-01.com.example:$PORT"; }

# start_target FLAG...: starts examples/nvmet, through the command $UNDER if that is set.
start_target() {
  # shellcheck disable=SC2086 # $UNDER is a command and its arguments.
  serve ${UNDER:-} "$BIN/nvmet" -listen "$HOST:$PORT" -nqn "$(nqn)" "$@"
  await_listener "$PORT"
}

stop_target() { kill -TERM "$SERVER" && served && says server stopped; }

# attach [FLAG...]: connects the host to the target, and sets $DISK. The keep-alive timeout is long
# enough for a guest that is starved of CPU.
attach() {
  nvme connect -t rdma -a "$HOST" -s "$PORT" -n "$(nqn)" -k 30 "${IDENTITY[@]}" "$@" && await find_disk
}

find_disk() {
  local disk
  for disk in /sys/block/nvme*; do
    DISK=/dev/${disk##*/}
    [[ -b $DISK && $(<"$disk/device/subsysnqn") == "$(nqn)" ]] && return
  done
  return 1
}

detach() {
  [[ $(nvme disconnect -n "$(nqn)") == *"disconnected 1 controller"* ]] || fail "the host had lost its controller"
}
