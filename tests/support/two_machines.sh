#!/usr/bin/env bash
# usage: two_machines.sh COMMAND [ARGUMENT...]
#
# Runs COMMAND beside two machines that are joined by one cable, eth0, and to nothing else. In it,
# `on MACHINE PROGRAM [ARGUMENT...]` runs a program on either one.
#
#   machine  IPv4       IPv6         the name of its IPv6 address
#   alpha    192.0.2.1  2001:db8::1  alpha6
#   beta     192.0.2.2  2001:db8::2  beta6
#
# Each has its own network, host name, hosts file and /dev/shm; other files are shared. As on Debian, a machine's
# own name resolves to 127.0.1.1 there. All of it lives in namespaces that end with COMMAND, as does every process
# that COMMAND started. The status is COMMAND's, or 77 where namespaces cannot be made.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
home=/run/machines

if [[ ${0##*/} == on ]]; then
  # shellcheck disable=SC2016
  exec ip netns exec "$1" unshare --uts sh -ec '
    hostname "$1" && mount --bind "$0/$1/hosts" /etc/hosts && mount --bind "$0/$1/shm" /dev/shm
    shift && exec "$@"' "$home" "$@"
fi

if [[ ${1:-} != --inside ]]; then
  isolated=(unshare --net --mount --pid --fork --kill-child --mount-proc)
  ((EUID == 0)) || isolated+=(--map-root-user)
  if ! why=$("${isolated[@]}" ip link add name one type veth peer name other 2>&1); then
    echo "skipped: cannot make network namespaces: $why"
    exit 77
  fi
  exec setpriv --pdeathsig KILL "${isolated[@]}" "$0" --inside "$@"
fi
shift
(($$ == 1)) || { echo "--inside is for the script's own use" >&2 && exit 2; }

mount -t tmpfs tmpfs /run
mkdir -p $home/{bin,alpha/shm,beta/shm}
ln -s "$(realpath "$0")" $home/bin/on
PATH=$home/bin:$PATH
export TUTTI_DOUBLE_NETWORK=$home
export OMPI_MCA_orte_tmpdir_base=$home # /tmp is shared with the machines of other tests
ip link set lo up
ip netns add alpha
ip netns add beta
ip link add name eth0 netns alpha type veth peer name eth0 netns beta

# set_up MACHINE NUMBER OTHER OTHER_NUMBER
set_up() {
  ip -netns "$1" -batch - <<END
address add 192.0.2.$2/24 dev eth0
address add 2001:db8::$2/64 dev eth0 nodad
link set lo up
link set eth0 up
END
  cat >"$home/$1/hosts" <<END
127.0.0.1 localhost
::1 localhost
127.0.1.1 $1
192.0.2.$4 $3
2001:db8::1 alpha6
2001:db8::2 beta6
END
}
set_up alpha 1 beta 2
set_up beta 2 alpha 1

# Not by exec: the first process of a namespace ignores most signals, and has to reap the orphans.
"$@" <&0 &
trap 'exit 143' TERM INT HUP
wait $!
