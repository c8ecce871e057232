#!/usr/bin/env bash
# Drives every step of `./run gpu` on one simulated GPU, in runs that stop and resume. usage: gpu_steps.sh OUTPUT_FOLDER
set -u
out=$1
rm -rf "$out"

for limit in 20 540 540 540; do
  ./run gpu --simulate --out "$out" --limit $limit --jobs 2 --case-limit 430 # a case can have 24 ranks, all on this CPU
  status=$?
  ((status == 3)) || break
done
if grep 'skipped: the demo' "$out/summary.txt" >&2; then exit 77; fi
if ((status != 0)); then
  grep -hE -B 40 '^=== (failed|timed out)' "$out"/*.log
  exit 1
fi

for expected in 'smoke +passed' 'contact +passed' 'fast +skipped' 'llama +skipped' 'core +passed' 'sanitize +skipped' 'bench +passed' 'faults +passed'; do
  grep -qE "^$expected " "$out/summary.txt" || { echo "The summary lacks: $expected" >&2 && exit 1; }
done
