#!/usr/bin/env bash
# usage: spread.sh RANKS PROGRAM [ARGUMENT...], inside support/two_machines.sh
#
# Runs RANKS ranks on each machine, under Open MPI's mpirun. MPICH 4.0 would not do: over TCP, its own MPI_Finalize
# sometimes hangs.
set -euo pipefail

# This script also stands in for ssh, through which mpirun reaches the other machine.
[[ -z ${SPREADING:-} ]] || exec on "$1" sh -c "${*:2}"
SPREADING=1 exec on alpha mpirun.openmpi --mca plm_rsh_agent "$(realpath "$0")" --bind-to none --host "alpha:$1,beta:$1" -n $((2 * $1)) "${@:2}"
