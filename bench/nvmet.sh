#!/usr/bin/env bash
# Compares examples/nvmet with Linux's own target on a RAM disk, on Soft-RoCE. The two take turns
# under one fio, in one boot. For each case it prints both targets' median rates, and the median and
# the range of the turns' ratios.
#
# Settings:
#   RDMALOOP_BENCH_TURNS   the turns of 2 s for each target and case; 7 by default
#   RDMALOOP_BENCH_FLAGS   flags for examples/nvmet
#   RDMALOOP_BENCH_JSON    the absolute path of a file, to which the rows are added in the form of
#                          the benchmark's -json
source "$(dirname "$0")/../tests/interop/lib.sh"
source tests/interop/nvme-lib.sh
TURNS=${RDMALOOP_BENCH_TURNS:-7}

start_kernel_target() {
  local root=/sys/kernel/config/nvmet
  local subsystem=$root/subsystems/$(nqn) port=$root/ports/1
  modprobe nvmet-rdma &&
    modprobe brd rd_nr=1 rd_size=16384 &&
    mount -t configfs config /sys/kernel/config &&
    mkdir -p "$subsystem/namespaces/1" "$port" &&
    echo 1 >"$subsystem/attr_allow_any_host" &&
    echo /dev/ram0 >"$subsystem/namespaces/1/device_path" &&
    echo 1 >"$subsystem/namespaces/1/enable" &&
    echo rdma >"$port/addr_trtype" &&
    echo ipv4 >"$port/addr_adrfam" &&
    echo "$HOST" >"$port/addr_traddr" &&
    echo "$PORT" >"$port/addr_trsvcid" &&
    ln -s "$subsystem" "$port/subsystems/"
}

# jobs_for KERNEL_DISK OUR_DISK: prints fio's job file. Both disks are written first, since a target
# need not touch memory to read a block that was never written.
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
# Prints a line for each case: its name, both medians, and the median, least and greatest ratio.
summarize() {
  awk -F';' '
    # Returns the median of a column of a case, and leaves its values in sorted.
    function median(name, column,   count, i, j, value) {
      count = turns[name, "ours"]
      for (i = 1; i <= count; i++) {
        value = column == "ratio" ? rate[name, "ours", i] / rate[name, "kernel", i] : rate[name, column, i]
        for (j = i; j > 1 && sorted[j - 1] > value; j--) sorted[j] = sorted[j - 1]
        sorted[j] = value
      }
      return (sorted[int((count + 1) / 2)] + sorted[int(count / 2) + 1]) / 2
    }
    split($3, job, "/") == 2 {
      names[job[1]] = 1
      turn = ++turns[job[1], job[2]]
      rate[job[1], job[2], turn] = $8 + 0
    }
    END {
      for (name in names) {
        ours = median(name, "ours")
        kernel = median(name, "kernel")
        ratio = median(name, "ratio")
        printf "%s;%d;%d;%.2f;%.2f;%.2f\n", name, ours, kernel, ratio, sorted[1], sorted[turns[name, "ours"]]
      }
    }'
}

# Reads the lines of summarize.
report() {
  local name ours kernel ratio least greatest
  while IFS=';' read -r name ours kernel ratio least greatest; do
    echo "$name: $ours reads a second against Linux's $kernel, a ratio of $ratio ($least to $greatest)"
    {
      printf '{"name":"nvmet.sh","case":"The NVMe target under fio, %s","label":"the target in Linux",' "$name"
      printf '"ratio":%s,"least":%s,"greatest":%s,"metric":"a second",' "$ratio" "$least" "$greatest"
      printf '"ours":{"a second":%s},"baseline":{"a second":%s}}\n' "$ours" "$kernel"
    } >>"${RDMALOOP_BENCH_JSON:-/dev/null}"
  done
}

compare() {
  local kernel_disk
  modprobe nvme-rdma || return
  PORT=4420
  start_kernel_target || return
  attach -l 0 || return
  kernel_disk=$DISK

  PORT=4421
  # shellcheck disable=SC2086 # There may be several flags.
  start_target -size 16 ${RDMALOOP_BENCH_FLAGS:-} || return
  attach -l 0 || return

  jobs_for "$kernel_disk" "$DISK" >/tmp/jobs
  client "${FIO[@]}" --gtod_reduce=1 --output-format=terse /tmp/jobs || return
  summarize <"$OUT/client" | sort >"$WORK/table"
}

inside() { LIMIT=$((TURNS * 20 + 100)) check "the comparison" compare; }

outside() {
  build nvmet
  GUEST_TIMEOUT=$((TURNS * 20 + 140)) guest inside
  if [[ -e $WORK/table ]]; then
    report <"$WORK/table"
  fi
}

main "$@"
