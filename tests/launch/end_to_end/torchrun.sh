#!/usr/bin/env bash
# usage: two_machines.sh torchrun.sh RANK TUTTI_RUN
# TORCHRUN names the launcher, if it is not on the PATH.
rank=$(realpath "$1") tutti_run=$(realpath "$2")
source "$(dirname "$0")/expect.sh"
torchrun=("${TORCHRUN:-torchrun}" --no-python --max-restarts 1 --monitor-interval 0.1)
needs "${torchrun[0]}"
export TUTTI_TIMEOUT=60 OMP_NUM_THREADS=1

# In the first attempt the last rank fails, once all have had their sums. The others wait to be stopped.
cat >fails_once <<'END'
#!/bin/sh -e
"$@"
! mkdir "attempt.$RANK" 2>/dev/null || {
  [ $((RANK + 1)) = "$WORLD_SIZE" ] || exec sleep 200
  until [ "$(ls -d attempt.* | wc -l)" = "$WORLD_SIZE" ]; do sleep 0.05; done
  exit 7
}
echo "rank $RANK has finished, after $TORCHELASTIC_RESTART_COUNT restarts"
END
chmod +x fails_once

begin_case "the static rendezvous, and a restart"
expect_status 0 on alpha "${torchrun[@]}" --nproc-per-node 3 --master-addr 127.0.0.1 --master-port 29500 \
  ./fails_once sh -ec '"$0" host nccl; "$1" --check' "$rank" "$tutti_run"
expect_sums host 0 0 0
expect_sums nccl 0 1 2
expect_count 12 " has 6$"
expect_count 3 "after 1 restarts"
expect_output "launcher +torchrun: rank 2 of 3, local rank 2"

# Only the agent that saw the failure counts a restart.
begin_case "the c10d rendezvous on two machines, and a restart"
rm -r attempt.*
job=("${torchrun[@]}" --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-id job --rdzv-endpoint alpha:29400 ./fails_once "$rank" nccl)
expect_status 0 on beta "${job[@]}" &
expect_status 0 on alpha "${job[@]}"
wait $!
expect_sums nccl 0 1 0 1
expect_count 8 " has 10$"
expect_count 2 "after 0 restarts"
expect_count 2 "after 1 restarts"

begin_case "a machine with another key is refused at the agent's store"
job=("${torchrun[0]}" --no-python --monitor-interval 0.1 --nnodes 2 --master-addr alpha --node-rank)
expect_status 0 on alpha "${job[@]}" 0 "$rank" nccl &
expect_status 0 on beta "${job[@]}" 1 sh -c '! HOME=$1 "$0" nccl && exec "$0" nccl' "$rank" "$work/other_home"
wait $!
expect_output "rank 1 has another key than rank 0" "export TUTTI_TOKEN="
expect_sums nccl 0 0

begin_case "the c10d rendezvous on one machine, where rank 0 hosts the store, and each rank sees one device"
TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 TUTTI_DOUBLE_DEVICES=1 expect_status 0 on alpha "${torchrun[@]}" --standalone \
  --nproc-per-node 2 sh -c 'TUTTI_DOUBLE_FIRST_DEVICE=$LOCAL_RANK exec "$0" host nccl' "$rank"
expect_sums host 0 0
expect_sums nccl 0 0
