#!/usr/bin/env bash
# A Slurm cluster of two machines, which end its daemons when they end. usage: two_machines.sh slurm.sh RANK TUTTI_RUN
rank=$(realpath "$1") tutti_run=$(realpath "$2")
source "$(dirname "$0")/expect.sh"
needs slurmctld slurmd srun
read -r _ _ users </proc/self/uid_map
((users > 1)) || { echo "skipped: Slurm's daemons need the real root" && exit 77; }
unset "${!SLURM@}"
export TUTTI_TIMEOUT=120 SLURM_CONF=$work/slurm.conf

# Nothing else can reach these machines, so it needs no authentication.
cat >slurm.conf <<END
ClusterName=tutti
SlurmctldHost=alpha(192.0.2.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation=$work/state
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/%n.pid
SlurmdSpoolDir=$work/%n
NodeName=alpha NodeAddr=192.0.2.1 CPUs=8
NodeName=beta NodeAddr=192.0.2.2 CPUs=8
PartitionName=all Nodes=ALL Default=YES
END
# It uses no control groups, but would look for those of version 2 at its start.
echo CgroupPlugin=cgroup/v1 >cgroup.conf
mkdir state alpha beta
on alpha slurmctld -D >slurmctld.log 2>&1 &
wait_until on alpha bash -c ': >/dev/tcp/alpha/6817'
for machine in alpha beta; do on $machine slurmd -D >$machine.log 2>&1 & done
wait_until bash -c '[[ $(on alpha sinfo --noheader --format "%D %t") == "2 idle" ]]'
srun=(on alpha srun)

begin_case "two jobs side by side, with no address"
expect_status 0 "${srun[@]}" -w alpha -N 1 -n 2 --mpi=pmi2 "$rank" host nccl &
expect_status 0 "${srun[@]}" -w alpha -N 1 -n 3 "$rank" host nccl
wait $!
expect_sums host 0 0
expect_sums nccl 0 1
expect_sums host 0 0 0
expect_sums nccl 0 1 2

begin_case "each rank sees one device"
TUTTI_DOUBLE_DEVICES=1 expect_status 0 "${srun[@]}" -N 1 -n 3 sh -c 'TUTTI_DOUBLE_FIRST_DEVICE=$SLURM_LOCALID exec "$0" nccl' "$rank"
expect_sums nccl 0 0 0

for mpi in none pmi2; do
  begin_case "two machines need an address, with --mpi=$mpi"
  expect_status 1 "${srun[@]}" --mpi=$mpi -N 2 -n 2 "$rank" nccl
  expect_count 2 "set MASTER_ADDR to rank 0's machine"
done

begin_case "the check knows the launcher, and what it lacks"
expect_status 1 "${srun[@]}" -N 2 -n 2 "$tutti_run" --check
expect_count 2 "^PROBLEM +launcher +Slurm: .*set MASTER_ADDR"

begin_case "tutti-run in a step of two machines"
expect_status 2 "${srun[@]}" -N 2 -n 2 "$tutti_run" -n 2 "$rank" nccl
expect_output "SLURM_STEP_NUM_NODES=2.*give --nnodes"
expect_status 0 "${srun[@]}" -N 2 -n 2 "$tutti_run" -n 2 --nnodes 2 --master-addr alpha "$rank" nccl
expect_sums nccl 0 1 0 1

begin_case "a second job on the same address and port gets no rank of the first"
at_alpha=("${srun[@]}" -N 2 -n 2 env MASTER_ADDR=alpha MASTER_PORT=29500 sh -c)
expect_status 0 "${at_alpha[@]}" 'until [ $SLURM_PROCID = 0 ] || [ -e refused ]; do sleep 0.05; done; exec "$0" nccl' "$rank" &
expect_status 1 "${at_alpha[@]}" '[ $SLURM_PROCID = 0 ] || exec "$0" nccl' "$rank"
touch refused
wait $!
expect_output "rank 1 is of the job SLURM_JOB_ID=.*, but rank 0 is of the job SLURM_JOB_ID="
expect_sums nccl 0 0

begin_case "a rank with another key gets no place in its own job"
expect_status 0 "${at_alpha[@]}" '[ $SLURM_PROCID = 0 ] || ! HOME=$PWD/other_home "$0" nccl || exit 3; exec "$0" nccl' "$rank"
expect_output "has another key" "export TUTTI_TOKEN="
expect_sums nccl 0 0

begin_case "the manual's batch script, in which a program without srun is one rank"
cat >job.sh <<'END'
#!/bin/sh -e
export MASTER_ADDR=$(scontrol show hostnames | head -n 1) MASTER_PORT=29500
srun "$1" nccl
"$1" host
END
expect_status 0 on alpha sbatch --wait --output batch.log -N 2 --ntasks-per-node 2 job.sh "$rank"
cat batch.log >>job.log
expect_sums nccl 0 1 0 1
expect_sums host 0
