#!/usr/bin/env bash
# usage: launchers.sh EXAMPLE TUTTI_RUN
#
# examples/with_mpi.cpp, built with Open MPI, runs under its mpirun and refuses to under other launchers.
set -uo pipefail
ulimit -c 0

# expect STATUS TEXT COMMAND...
expect() {
  local output status=succeeds
  output=$("${@:3}" 2>&1) || status=fails
  [[ $status == "$1" && $output == *"$2"* ]] || { printf '%s %s:\n%s\n' "${*:3}" $status "$output" && exit 1; }
}

expect succeeds "the average of 4 ranks is 1.5" mpirun.openmpi --oversubscribe -n 4 "$1"
expect succeeds "the average of 1 ranks is 0" "$1"
expect fails "WORLD_SIZE is 2, but MPI sees this process alone" "$2" -n 2 "$1"
expect succeeds "the average of 3 ranks is 1" env RANK=0 WORLD_SIZE=1 mpirun.openmpi --oversubscribe -n 3 "$1"
expect fails "PMIX_RANK is set, but MPI sees this process alone" env PMIX_RANK=1 "$1"
command -v mpirun.mpich >/dev/null || { echo "skipped: there is no mpirun.mpich" && exit 77; }
expect fails "PMI_SIZE is 2, but MPI sees this process alone" mpirun.mpich -n 2 "$1"
expect fails "PMI_SIZE is 2, but MPI sees this process alone" env RANK=0 WORLD_SIZE=1 mpirun.mpich -n 2 "$1"
expect fails "PMI_ID is set, but MPI sees this process alone" mpirun.mpich -pmi-port -n 2 "$1"
