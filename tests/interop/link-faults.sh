#!/usr/bin/env bash
# Loses, delays and reorders packets between two guests, and then cuts their link. These are the
# cases of tests/faults that need two guests.
#
#   link-faults.sh [rxe|siw]...     (both by default)
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/../.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
go test -c -o "$work/faults.test" ./tests/faults

(($#)) || set -- rxe siw
result=0
for driver; do
  case $driver in
    rxe) options=() ;;
    siw) options=(--siw) ;;
    *) echo "usage: link-faults.sh [rxe|siw]..." >&2; exit 2 ;;
  esac
  echo "On $driver:"
  RDMALOOP_TEST_TWO_GUESTS=1 GUEST_TIMEOUT=${GUEST_TIMEOUT:-150} scripts/rdma-guest "${options[@]}" \
    --peer "RDMALOOP_TEST_ROLE=far-side $(printf %q "$work/faults.test")" \
    "$work/faults.test" -test.v -test.run '^TestBetweenTwoGuests$' -test.timeout 110s || result=1
done
exit "$result"
