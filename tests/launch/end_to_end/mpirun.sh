#!/usr/bin/env bash
# usage: two_machines.sh mpirun.sh RANK TUTTI_RUN openmpi|mpich
rank=$(realpath "$1") tutti_run=$(realpath "$2")
source "$(dirname "$0")/expect.sh"
needs "mpirun.$3"
export TUTTI_TIMEOUT=120

if [[ $3 == openmpi ]]; then
  mpirun=(on alpha mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none)
  name="Open MPI" local_rank=OMPI_COMM_WORLD_LOCAL_RANK
else
  mpirun=(on alpha mpirun.mpich)
  name=MPICH local_rank=MPI_LOCALRANKID
fi

begin_case "two jobs side by side, with no address"
expect_status 0 "${mpirun[@]}" -np 2 "$rank" host nccl &
expect_status 0 "${mpirun[@]}" -np 3 "$rank" host nccl
wait $!
expect_sums host 0 0
expect_sums nccl 0 1
expect_sums host 0 0 0
expect_sums nccl 0 1 2

begin_case "each rank sees one device"
TUTTI_DOUBLE_DEVICES=1 expect_status 0 "${mpirun[@]}" -np 3 sh -c "TUTTI_DOUBLE_FIRST_DEVICE=\$$local_rank exec \"\$0\" nccl" "$rank"
expect_sums nccl 0 0 0

begin_case "the check knows the launcher"
expect_status 0 "${mpirun[@]}" -np 2 "$tutti_run" --check
expect_output "launcher +$name: rank 1 of 2, local rank 1"
