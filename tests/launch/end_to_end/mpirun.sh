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
# Two of Open MPI's mpiruns race to create their session folder, unless each has its own.
mkdir /run/other-job
OMPI_MCA_orte_tmpdir_base=/run/other-job expect_status 0 "${mpirun[@]}" -np 2 "$rank" host nccl &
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

begin_case "in a pod, and inside and around tutti-run"
RANK=0 WORLD_SIZE=1 expect_status 0 "${mpirun[@]}" -np 3 "$rank" host
expect_sums host 0 0 0
expect_status 0 "${mpirun[@]}" -np 2 "$tutti_run" -n 2 "$rank" host
expect_count 2 "rank 1 of 2 on device 0 has 3"
RANK=1 WORLD_SIZE=2 expect_status 1 "${mpirun[@]}" -np 3 "$rank" host
expect_output "RANK=1 WORLD_SIZE=2 and .*SIZE=3 disagree"

begin_case "with a port, only MPICH needs a key file"
[[ ! -e home/.tutti-key ]] || fail "a job without a port made a key file"
MASTER_PORT=29500 expect_status 0 "${mpirun[@]}" -np 2 "$rank" nccl
expect_sums nccl 0 1
[[ $([[ -e home/.tutti-key ]] && echo mpich || echo openmpi) == "$3" ]] || fail "the key came from elsewhere"

begin_case "a rank with another key gets no place in its own job"
MASTER_PORT=29500 expect_status 0 "${mpirun[@]}" -np 2 sh -c \
  "[ \$$local_rank = 0 ] || ! TUTTI_TOKEN=theirs \"\$0\" nccl || exit 3; exec \"\$0\" nccl" "$rank"
expect_output "has another key"
expect_sums nccl 0 1

if [[ $3 == mpich ]]; then
  begin_case "a launcher that tells no size"
  expect_status 1 "${mpirun[@]}" -pmi-port -np 2 "$rank" host
  expect_output "PMI_ID is set, but WORLD_SIZE is not"
  WORLD_SIZE=2 expect_status 0 "${mpirun[@]}" -pmi-port -np 2 "$rank" host
  expect_sums host 0 0
fi
