#!/usr/bin/env bash
# Compares examples/nvmet with Linux's own target on a RAM disk, on Soft-RoCE. The two take turns in one boot, under
# one fio. It prints rows for the benchmark's table: each one's median, and the median and the range of the turns' ratios.
#
# Settings: RDMALOOP_BENCH_TURNS (7), of 2 s for each target and case; RDMALOOP_BENCH_FLAGS, for examples/nvmet.
source "$(dirname "$0")/../tests/interop/lib.sh"
source tests/interop/nvme-lib.sh
TURNS=${RDMALOOP_BENCH_TURNS:-7}

start_kernel_target() {
  local root=/sys/kernel/config/nvmet
  local subsystem=$root/subsystems/$(nqn) port=$root/ports/1
  modprobe nvmet-rdma && modprobe brd rd_nr=1 rd_size=16384 && mount -t configfs config /sys/kernel/config &&
    mkdir -p "$subsystem/namespaces/1" "$port" &&
    echo 1 >"$subsystem/attr_allow_any_host" &&
    echo /dev/ram0 >"$subsystem/namespaces/1/device_path" && echo 1 >"$subsystem/namespaces/1/enable" &&
    echo rdma >"$port/addr_trtype" && echo ipv4 >"$port/addr_adrfam" &&
    echo "$HOST" >"$port/addr_traddr" && echo "$PORT" >"$port/addr_trsvcid" &&
    ln -s "$subsystem" "$port/subsystems/"
}

# Both disks are written first, since neither target has to touch memory for a block that never was.
jobs_for() {
  local -A disks=([kernel]=$1 [ours]=$2)
  local order=(kernel ours) target turn
  for target in "${order[@]}"; do
    printf '[fill]\nstonewall\nfilename=%s\nrw=write\nbs=256k\niodepth=4\n' "${disks[$target]}"
  done
  for ((turn = 0; turn < TURNS; turn++)); do
    for shape in "4k randread 32" "128k read 8"; do
      read -r size pattern depth <<<"$shape"
      for target in "${order[@]}"; do
        printf '[%s]\nstonewall\nfilename=%s\nrw=%s\nbs=%s\niodepth=%s\ntime_based\nruntime=2\nnorandommap\n' \
          "$size $pattern at depth $depth/$target" "${disks[$target]}" "$pattern" "$size" "$depth"
      done
    done
    order=("${order[1]}" "${order[0]}")
  done
}

# Reads fio's terse lines, whose third field is the job and whose eighth is its reads a second.
summarize() {
  awk -F';' '
    function median(name, column,   i, j, v) {
      for (i = 1; i <= turns[name, "ours"]; i++) {
        v = column == "ratio" ? rate[name, "ours", i] / rate[name, "kernel", i] : rate[name, column, i]
        for (j = i; j > 1 && sorted[j - 1] > v; j--) sorted[j] = sorted[j - 1]
        sorted[j] = v
      }
      return (sorted[int(i / 2)] + sorted[int((i + 1) / 2)]) / 2
    }
    split($3, job, "/") == 2 { names[job[1]]; rate[job[1], job[2], ++turns[job[1], job[2]]] = $8 + 0 }
    END {
      for (name in names) {
        printf "| `nvmet.sh` | The NVMe target under fio, %s | %d a second ", name, median(name, "ours")
        printf "| the target in Linux: %d a second | **%.2f**", median(name, "kernel"), median(name, "ratio")
        printf " (%.2f to %.2f) |\n", sorted[1], sorted[turns[name, "ours"]]
      }
    }'
}

compare() {
  local kernel
  modprobe nvme-rdma && PORT=4420 && start_kernel_target && attach -l 0 && kernel=$DISK || return
  # shellcheck disable=SC2086 # several flags
  PORT=4421 && start_target -size 16 ${RDMALOOP_BENCH_FLAGS:-} && attach -l 0 || return
  jobs_for "$kernel" "$DISK" >/tmp/jobs
  client "${FIO[@]}" --gtod_reduce=1 --output-format=terse /tmp/jobs && summarize <"$OUT/client" | sort >"$WORK/table"
}

inside() { LIMIT=$((TURNS * 20 + 100)) check "the comparison" compare; }

outside() {
  build nvmet
  GUEST_TIMEOUT=$((TURNS * 20 + 140)) guest inside
  [[ ! -e $WORK/table ]] || cat "$WORK/table"
}

main "$@"
