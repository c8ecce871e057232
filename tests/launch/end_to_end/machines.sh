#!/usr/bin/env bash
# Jobs of tutti-run across two machines. usage: two_machines.sh machines.sh TUTTI_RUN RANK RENDEZVOUS_ONLY FAULTY_MACHINE
tutti_run=$(realpath "$1") rank=$(realpath "$2") rendezvous_only=$(realpath "$3") gpus=$(realpath "$4")
source "$(dirname "$0")/expect.sh"
export TUTTI_TIMEOUT=120

# machine NAME STATUS ADDRESS ARGUMENT...
machine() {
  expect_status "$2" on "$1" "$tutti_run" --nnodes 2 --node-rank "$([[ $1 == alpha ]] && echo 0 || echo 1)" --master-addr "${@:3}"
}

# both STATUS ADDRESS ARGUMENT...
both() {
  machine beta "$@" &
  machine alpha "$@"
  wait $!
}

for address in alpha 192.0.2.1 alpha6 2001:db8::1 '[2001:db8::1]' '[2001:db8::1]:7000'; do
  begin_case "Nccl at $address"
  TUTTI_CHECK=1 both 0 "$address" --nproc-per-node 2 "$rank" nccl
  expect_sums nccl 0 1 0 1
done

begin_case "alpha's name is a loopback address there, and nowhere else"
both 0 alpha -n 1 "$rendezvous_only"
expect_output "rank 0 .* first at 127.0.1.1 and the last at 192.0.2.2" "rank 1 .* first at 192.0.2.1 and the last at 192.0.2.2"

for address in alpha alpha6; do
  begin_case "both machines hear of a death and go on, at $address"
  machine beta 137 $address --keep-going -n 2 "$rank" loss &
  machine alpha 0 $address -n 2 "$rank" loss
  wait $!
  expect_count 3 "PeerError: .*rank 3"
  expect_sums nccl 0 1 0
done

begin_case "the same for ranks that meet through a store, with no address"
mkdir store
FILE_STORE=store machine beta 137 nowhere --keep-going -n 2 "$rank" loss &
FILE_STORE=store machine alpha 0 nowhere -n 2 "$rank" loss
wait $!
expect_count 3 "PeerError: .*rank 3"
expect_sums nccl 0 1 0

begin_case "a machine that shares no home folder is told how to get the key"
machine alpha 0 alpha -n 1 "$rank" nccl &
HOME=$work/other_home machine beta 1 alpha -n 1 "$rank" nccl
expect_output "has another key" 'export TUTTI_TOKEN=' 'scp -p alpha:.tutti-key ~/'
cp -p home/.tutti-key other_home/
HOME=$work/other_home machine beta 0 alpha -n 1 "$rank" nccl
wait $!
expect_sums nccl 0 0

begin_case "by hand, a rank's device is its place on its machine"
ranks=()
for place in 3:alpha 2:beta 1:beta 0:alpha; do
  expect_status 0 on "${place#*:}" env RANK="${place%:*}" WORLD_SIZE=4 MASTER_ADDR=alpha MASTER_PORT=7000 "$rank" nccl &
  ranks+=($!)
done
for process in "${ranks[@]}"; do wait "$process"; done
expect_sums nccl 0 0 1 1

begin_case "beta starts late"
machine alpha 0 alpha -n 2 "$rank" nccl &
wait_until on beta bash -c ': >/dev/tcp/alpha/29500'
sleep 0.5
machine beta 0 alpha -n 2 "$rank" nccl
wait $!
expect_sums nccl 0 1 0 1

begin_case "alpha starts late, and has neither a name nor an address before"
machine beta 0 newcomer -n 2 "$rank" nccl &
sleep 0.5
on beta sh -c 'echo 192.0.2.3 newcomer >>/etc/hosts'
sleep 0.5
on alpha sh -c 'echo 127.0.1.1 newcomer >>/etc/hosts; ip address add 192.0.2.3/24 dev eth0'
machine alpha 0 newcomer -n 2 "$rank" nccl
wait $!
expect_sums nccl 0 1 0 1

begin_case "a name whose first address is refused"
on beta sh -c 'printf "2001:db8::2 twice\n192.0.2.1 twice\n" >>/etc/hosts'
machine beta 0 twice -n 1 "$rank" nccl &
machine alpha 0 0.0.0.0 -n 1 "$rank" nccl
wait $!
expect_sums nccl 0 0

begin_case "beta never comes"
TUTTI_TIMEOUT=1 machine alpha 1 alpha -n 2 "$rendezvous_only"
expect_output "ranks (1,)?2,3 of 4 did not join at alpha port 29500"

begin_case "Host refuses to span machines"
both 1 alpha -n 1 "$rank" host
expect_count 2 "this job spans machines"

begin_case "the check crosses machines"
install_fake_nvidia "$gpus"
LD_LIBRARY_PATH=$work TUTTI_DOUBLE_DEVICES=2 both 0 alpha --check
expect_count 2 "^ok +rendezvous +4 ranks"
expect_count 2 "the sums over 4 GPUs are right"

begin_case "the check on one machine of two"
TUTTI_TIMEOUT=1 machine beta 1 alpha --check
expect_output "^PROBLEM +rendezvous .*rank 0 did not answer at alpha port 29500"

begin_case "the check of an address that does not resolve, and of a port that is taken"
expect_status 1 on beta env RANK=1 WORLD_SIZE=2 MASTER_ADDR=nobody MASTER_PORT=29500 "$tutti_run" --check
machine alpha 0 alpha -n 1 "$rendezvous_only" &
wait_until on beta bash -c ': >/dev/tcp/alpha/29500'
expect_status 1 on alpha env RANK=0 WORLD_SIZE=2 MASTER_ADDR=alpha MASTER_PORT=29500 "$tutti_run" --check
machine beta 0 alpha -n 1 "$rendezvous_only"
wait $!
expect_output "nobody port 29500, which does not resolve" "cannot listen: Address already in use"

begin_case "the check of a container's small /dev/shm, and of one without /proc"
LD_LIBRARY_PATH=$work expect_status 0 on beta sh -c 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$0" --check' "$tutti_run"
expect_output "^note +shared memory .* has 64 MiB free" "--shm-size"
expect_status 0 on beta sh -c 'mount -t tmpfs tmpfs /proc && exec "$0" --check' "$tutti_run"
expect_output "^ok +all-reduce +on Host"

begin_case "1,000 ranks, with 1,024 descriptors for each, and the short queue of older kernels"
on alpha sh -c 'echo 128 >/proc/sys/net/core/somaxconn'
ulimit -Sn 1024
both 0 alpha -n 500 sh -c 'ulimit -n 1024 && exec "$0"' "$rendezvous_only"
expect_count 1000 "of 1000 has the payload from 0"
echo "done (at $SECONDS s)"
