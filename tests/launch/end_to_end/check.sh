#!/usr/bin/env bash
# tutti-run --check and -n gpu, on sound machines and faulty ones. usage: check.sh TUTTI_RUN FAULTY_MACHINE
tutti_run=$(realpath "$1") machine=$(realpath "$2")
source "$(dirname "$0")/expect.sh"
unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT CUDA_VISIBLE_DEVICES "${!SLURM@}" "${!TUTTI@}"

begin_case "tutti-run links nothing of NVIDIA's"
expect_status 0 ldd "$tutti_run"
expect_no_output "libcuda|libnccl"

if ! compgen -G '/dev/nvidia*' >/dev/null; then
  begin_case "this machine, which has no GPU"
  expect_status 0 "$tutti_run" --check
  expect_output "^note +GPUs +none" "^A job would run on Host"
fi

install_fake_nvidia "$machine"
export LD_LIBRARY_PATH=$work TUTTI_DOUBLE_DEVICES=4
host_is_right="^ok +all-reduce +on Host, . ranks have the right sums"

# check STATUS TITLE [OPTION...]  A problem always comes with a remedy, and never keeps Host from being tried.
check() {
  begin_case "$2"
  expect_status "$1" "$tutti_run" --check "${@:3}"
  expect_output "$host_is_right"
  if (($1 == 0)); then expect_no_output PROBLEM; else expect_output "^PROBLEM" "^ +-> " "^A job would not run"; fi
}

earlier='[{"ph":"M","name":"tutti_run","pid":0,"args":{}}]'
echo "$earlier" >trace.json
TUTTI_TRACE=trace.json check 0 "a sound machine"
expect_output "launcher +none" "^ok +CUDA driver +for CUDA 13.2, $work" "^ok +CUDA runtime +13.2, $work" "^ok +NCCL +2\.[0-9]+\.[0-9]+, " \
  "^ok +GPUs +4$" "^ok +GPU 3 +Double 103, sm_90, 3072 MiB free of 4096 MiB" "^ok +peer access" "shared memory .*/dev/shm" \
  "^ok +all-reduce +on NCCL, the sums over 4 GPUs are right" "^A job would run, on Nccl"
[[ $(<trace.json) == "$earlier" ]] || fail "the trace was overwritten"

TUTTI_DOUBLE_DEVICES=1 check 0 "one GPU"
expect_output "over 1 GPU are right"
check 0 "fewer ranks than GPUs" -n 2
expect_output "over 2 GPUs"
check 1 "more ranks than GPUs" -n 5
expect_output "5 ranks need a GPU each, but they see 4 GPUs" "Use -n 4"
CUDA_VISIBLE_DEVICES='' TUTTI_DOUBLE_DEVICES=0 TUTTI_DOUBLE_NCCL_VERSION=21705 check 0 "no GPU, so an old NCCL does not matter"
expect_output 'no device, with CUDA_VISIBLE_DEVICES=""' "^note +NCCL +2.17.5" "^A job would run on Host"
TUTTI_DOUBLE_DEVICES=0 check 1 "no GPU, though some are asked for" -n gpu

MACHINE_DRIVER=12080 check 1 "an old driver"
expect_output "^PROBLEM +CUDA runtime +13.2.*too new for the driver" "one for CUDA 13, or .* for CUDA 12"
MACHINE_DRIVER=13000 check 0 "a slightly old driver"
expect_output "^note +CUDA runtime .*same major version" "on NCCL"
TUTTI_DOUBLE_NCCL_VERSION=2804 check 1 "an NCCL that is too old for tutti"
expect_output "^PROBLEM +NCCL +2.8.4, .*needs 2.18.0"
TUTTI_DOUBLE_NCCL_VERSION=21805 check 1 "an NCCL that is older than its header"
expect_output "^PROBLEM +NCCL +2.18.5, .*found the header of 2\."

for library in libcuda.so.1 libcudart.so libnccl.so.2; do
  mkdir broken && touch broken/$library
  LD_LIBRARY_PATH=$work/broken:$work check 1 "a $library that does not load"
  expect_output "^PROBLEM .*broken/$library: file too short"
  rm -r broken
done

while IFS=: read -r status fault pattern; do
  MACHINE_FAULT=$fault check "$status" "$fault"
  expect_output "$pattern"
done <<'END'
0:stub:take its folder off LD_LIBRARY_PATH
1:no fabric manager:Start nvidia-fabricmanager
1:other module:Reboot
1:compat:cuda-compat
1:no uvm:nvidia-uvm
1:driver crashes:was killed by signal 9 .* in cuInit
1:full:^PROBLEM +GPU 1 +Double 101: cudaMemGetInfo failed: out of memory
0:islands:GPU 3 cannot reach 0,1$
1:link fails:on NCCL, rank 1: ncclAllReduce failed
1:link loses the tail:a wrong sum: element 262143 of 262144
END

begin_case "a driver and a link that hang"
MACHINE_FAULT="driver hangs" TUTTI_TIMEOUT=0.1 expect_status 1 "$tutti_run" --check &
MACHINE_FAULT="link hangs" TUTTI_TIMEOUT=3 expect_status 1 "$tutti_run" --check -n 1
wait $!
expect_output "hung for 100 ms in cuInit" "hung for 3 s in ncclAllReduce"

export TUTTI_DOUBLE_DEVICES=0
RANK=3 WORLD_SIZE=2 check 1 "a wrong rank"
expect_output "^PROBLEM +launcher +RANK and WORLD_SIZE: RANK is 3, but WORLD_SIZE is 2"
TUTTI_TIMEOUT=soon check 1 "a wrong timeout"
expect_output '^PROBLEM +launcher +TUTTI_TIMEOUT is "soon"'
echo "the user's" >notes.txt
for path in missing/trace.json . notes.txt; do
  TUTTI_TRACE=$path check 1 "a trace at $path"
  expect_output "^PROBLEM +launcher +cannot write to TUTTI_TRACE \"$path\""
done
TUTTI_TRACE=new.json check 0 "a trace that is not there yet"
[[ ! -e new.json ]] || fail "the check wrote a trace"
RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.1.1 MASTER_PORT=7 check 0 "loopback for two machines"
expect_output "^note +launcher .*no other machine can reach"

begin_case "an empty token"
TUTTI_TOKEN='' expect_status 1 "$tutti_run" --check
expect_output "^PROBLEM +launcher +TUTTI_TOKEN is set but empty"
expect_no_output "\.[ch]pp:"

begin_case "more ranks than Host takes"
expect_status 1 "$tutti_run" --check -n 257
expect_output "^PROBLEM +all-reduce .*at most 256 ranks"

begin_case "under tutti-run"
expect_status 0 "$tutti_run" -n 2 "$tutti_run" --check
expect_output "launcher +tutti-run: rank 1 of 2, local rank 1, rendezvous on this machine"

begin_case "with SIGCHLD ignored"
expect_status 0 env --ignore-signal=CHLD "$tutti_run" --check

begin_case "torchrun's words for a number of ranks"
TUTTI_DOUBLE_DEVICES=3 expect_status 0 "$tutti_run" --nproc_per_node=gpu --nnodes 1:1 sh -c 'echo gpu $WORLD_SIZE'
TUTTI_DOUBLE_DEVICES=5 expect_status 0 "$tutti_run" -n auto sh -c 'echo auto $WORLD_SIZE'
TUTTI_DOUBLE_DEVICES=5 expect_status 0 "$tutti_run" -n cpu sh -c 'echo cpu $WORLD_SIZE'
expect_status 0 "$tutti_run" -n auto sh -c 'echo without $WORLD_SIZE'
cpus=$("$tutti_run" -n cpu --no-label printenv WORLD_SIZE | sort -u)
((cpus <= $(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc))) || fail "more ranks than CPUs"
expect_output "gpu 3$" "auto 5$" "cpu $cpus$" "without $cpus$"
TUTTI_DOUBLE_DEVICES=5 expect_status $((cpus > 256)) "$tutti_run" --check -n cpu
((cpus > 256)) || expect_output "on Host, $((cpus > 2 ? cpus : 2)) ranks"
expect_status 1 "$tutti_run" -n gpu true
expect_status 2 "$tutti_run" -n GPU true
expect_status 2 "$tutti_run" true -n 2
expect_output "or gpu, cpu or auto" 'with -n before the program "true"'
expect_status 2 "$tutti_run" -n 1 --nnodes 1:2 true
expect_status 2 "$tutti_run" --check true
expect_output "asks for GPUs, and there are none" "for a range, use torchrun" "runs no program"
