# shellcheck shell=bash
# What the scripts that test tutti-run and the other launchers share.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# Key files go there. A machine that shares no home folder has the second.
mkdir home other_home
export HOME=$work/home

fail() {
  printf 'FAILED: %s\n' "$@" >&2
  tail -n 60 -- *.log >&2
  exit 1
}

# needs PROGRAM...  Skips the test without them.
needs() {
  for program; do command -v "$program" >/dev/null || { echo "skipped: $program is not installed" && exit 77; }; done
}

# begin_case TITLE  Begins a case.
begin_case() {
  echo "$1 (at $SECONDS s)"
  : >job.log
}

# expect_status STATUS COMMAND...  Runs the command, and adds its output to the case's.
expect_status() {
  local status=0
  timeout --kill-after 5 200 "${@:2}" >>job.log 2>&1 </dev/null || status=$?
  ((status == $1)) || fail "status $status, not $1, from ${*:2}"
}

# expect_output PATTERN...  The case's output has each of these regular expressions.
expect_output() {
  for pattern; do grep -qE -- "$pattern" job.log || fail "no $pattern"; done
}

expect_no_output() { ! grep -qE -- "$1" job.log || fail "$1 was not expected"; }

# expect_count COUNT PATTERN
expect_count() { (($(grep -cE -- "$2" job.log) == $1)) || fail "not $1 times $2"; }

# expect_sums BACK_END DEVICE...  Every rank of the program `rank` has the right sum, on the device that is listed for it.
expect_sums() {
  local back_end=$1 number=0
  shift
  for device; do expect_output "$back_end: rank $((number++)) of $# on device $device has $(($# * ($# + 1) / 2))\$"; done
}

# wait_until COMMAND...  Repeats it until it succeeds.
wait_until() {
  local end=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || fail "timed out waiting for $*"
    sleep 0.05
  done
}

# install_fake_nvidia FAULTY_MACHINE  Puts it in the working folder, under the names of the three libraries.
install_fake_nvidia() {
  for library in libcuda.so.1 libcudart.so libnccl.so.2; do ln -s "$1" $library; done
  ln -s "${1%/*}/libshared_double.so" .
}
