#!/usr/bin/env bash
# Measures the benchmark's figures, and writes them into bench/README.md, docs/performance.md and
# that page's chart. Run it as root, on an idle machine.
#
#   figures.sh [null] [embedded] [kernel]     all three devices by default
#
# The embedded provider is measured in two ways, which can also be named alone: shared and tcp.
#
# Each device's rows are kept in figures/measured, so a device can be measured on its own. If a row
# fails, the script stops, and that device keeps its earlier figures.
set -euo pipefail
cd "$(dirname "$0")"

declare -A FLAGS=(
  [null]='-parts a -turns 7 -time 200ms'
  [shared]='-parts c,bulk,rpc,ucx -turns 5 -time 400ms'
  [tcp]='-parts tcp,links -turns 5 -time 400ms'
  [kernel]='-parts b,d,bulk-kernel,rpc-kernel,scale -turns 3 -time 1s'
)

describe_machine() {
  local cores=cores model system go
  if grep -qw hypervisor /proc/cpuinfo; then
    cores='virtual cores'
  fi
  model=$(lscpu | sed -n 's/^Model name: *//p' | head -n 1)
  system=$(sed -n 's/^PRETTY_NAME="\(.*\)"/\1/p' /etc/os-release)
  go=$(go env GOVERSION)
  echo "$(nproc) $cores ($model), with $system, Go ${go#go} and gcc $("${CC:-cc}" -dumpversion)"
}

# Prints the ticks of all CPUs so far, and then those of them that a hypervisor took.
read_ticks() { awk '$1 == "cpu" { print $2 + $3 + $4 + $5 + $6 + $7 + $8 + $9, $9 }' /proc/stat; }

# measure DEVICE: prints a line of JSON about the conditions, and then one for each row.
measure() {
  local flags=${FLAGS[$1]} before steal
  before=$(read_ticks)
  # shellcheck disable=SC2086 # There are several flags.
  "$work/bench" -json $flags >"$work/rows"
  if [[ $1 == kernel ]]; then
    RDMALOOP_BENCH_TURNS=3 RDMALOOP_BENCH_JSON=$work/rows ./nvmet.sh >&2
  fi
  steal=$(echo "$before $(read_ticks)" | LC_ALL=C awk '{ printf "%.1f", 100 * ($4 - $2) / ($3 - $1) }')
  printf '{"machine":"%s","flags":"%s","steal":%s}\n' "$(describe_machine)" "$flags" "$steal"
  cat "$work/rows"
}

if (($# == 0)); then
  set -- null embedded kernel
fi
devices=()
for device; do
  if [[ $device == embedded ]]; then
    devices+=(shared tcp)
  elif [[ -v FLAGS[$device] ]]; then
    devices+=("$device")
  else
    echo "figures.sh: there is no device $device; choose from null, embedded, shared, tcp and kernel" >&2
    exit 2
  fi
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
go build -o "$work/bench" .
go build -o "$work/figures" ./figures
for device in "${devices[@]}"; do
  measure "$device" >"$work/measured"
  cp "$work/measured" "figures/measured/$device.jsonl"
  "$work/figures"
done
