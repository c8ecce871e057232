# shellcheck shell=bash
# What the scripts that test tutti-run and the other launchers share.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() {
  printf 'FAILED: %s\n' "$@" >&2
  tail -n 60 -- *.log >&2
  exit 1
}

# needs PROGRAM...  Skips the test without them.
needs() {
  for program; do command -v "$program" >/dev/null || { echo "skipped: $program is not installed" && exit 77; }; done
}

# try TITLE  Begins a case.
try() {
  echo "$1 (at $SECONDS s)"
  : >job.log
}

# ends_with STATUS COMMAND...  Runs the command, and adds its output to the case's.
ends_with() {
  local status=0
  timeout --kill-after 5 200 "${@:2}" >>job.log 2>&1 </dev/null || status=$?
  ((status == $1)) || fail "status $status, not $1, from ${*:2}"
}

# says PATTERN...  The case's output has each of these regular expressions.
says() {
  for pattern; do grep -qE -- "$pattern" job.log || fail "no $pattern"; done
}

never_says() { ! grep -qE -- "$1" job.log || fail "$1 was not expected"; }

# says_times COUNT PATTERN
says_times() { (($(grep -cE -- "$2" job.log) == $1)) || fail "not $1 times $2"; }

# ran BACK_END DEVICE...  Every rank of the program `rank` has the right sum, on the device that is listed for it.
ran() {
  local back_end=$1 number=0
  shift
  for device; do says "$back_end: rank $((number++)) of $# on device $device has $(($# * ($# + 1) / 2))\$"; done
}

# await COMMAND...  Repeats it until it succeeds.
await() {
  local end=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || fail "waited in vain for $*"
    sleep 0.05
  done
}

# pose_as_nvidia FAULTY_MACHINE  Puts it in the working folder, under the names of the three libraries.
pose_as_nvidia() {
  for library in libcuda.so.1 libcudart.so libnccl.so.2; do ln -s "$1" $library; done
  ln -s "${1%/*}/libshared_double.so" .
}
