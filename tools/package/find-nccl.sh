#!/bin/sh
# Finds NCCL for Meson and CMake alike, and prints the path of its library.
#
# usage: find-nccl.sh FORWARD OPTION CHOSEN CHOSEN_TOOLKIT TOOLKIT COMPILER [FLAG...]
#
#   FORWARD         a folder to fill with headers that include that library's. On the include path it beats any other
#                   nccl.h, as the real folder would not if it were /usr/include, and brings no unrelated header along.
#   OPTION          how the user of this build system names a folder, for messages
#   CHOSEN          the folder that they named, or nothing
#   CHOSEN_TOOLKIT  the CUDA toolkit that they named, or nothing
#   TOOLKIT         the CUDA toolkit that was found, or nothing
#
# Without NCCL it says why on standard error. The status is then 2 if there is a CHOSEN, and otherwise 1. With NCCL,
# standard error names any variable that was passed over.
forward=$1 option=$2 chosen=$3 chosen_toolkit=$4 toolkit=$5
shift 5
tried=
passed_over=

accept() {
  mkdir -p "$forward" || exit 2
  for stale in "$forward"/*.h; do [ -f "$1/${stale##*/}" ] || rm -f "$stale"; done
  for header in "$1"/nccl*.h; do
    text=$(printf '#pragma GCC system_header\n#include "%s"' "$header")
    copy=$forward/${header##*/}
    # Rewriting the same text would rebuild the user's project.
    [ "$(cat "$copy" 2>/dev/null)" = "$text" ] || printf '%s\n' "$text" >"$copy" || exit 2
  done
  [ -z "$passed_over" ] || printf '%s\n' "The search for NCCL passed over:$passed_over" >&2
  printf '%s\n' "$2"
  exit 0
}

# Accepts the folder if it has both the header and the library: itself, as a CUDA target, or in NVIDIA's wheel.
look_in() {
  [ -n "$1" ] || return 0
  case $1 in /*) top=${1%/} ;; *) top=$PWD/${1%/} ;; esac
  lacks="no include/nccl.h"
  for root in "$top" "$top/targets/$(uname -m)-linux" "$top/targets/sbsa-linux" "$top/nvidia/nccl" \
    "$top"/lib/python*/site-packages/nvidia/nccl; do
    [ -f "$root/include/nccl.h" ] || continue
    version=$(sed -n 's/^#define NCCL_VERSION_CODE \([0-9][0-9]*\).*/\1/p' "$root/include/nccl.h")
    lacks="an NCCL older than 2.18"
    [ "${version:-21800}" -ge 21800 ] || continue
    lacks="nccl.h, but no libnccl in lib or lib64"
    for name in libnccl.so libnccl.so.2 libnccl.a; do
      for folder in "$root/lib/$(uname -m)-linux-gnu" "$root/lib64" "$root/lib"; do
        [ ! -f "$folder/$name" ] || accept "$root/include" "$folder/$name"
      done
    done
  done
  tried="$tried
  $2: ${top:-/} has $lacks"
}

if [ -n "$chosen" ]; then
  look_in "$chosen" "$option"
  printf '%s\n' "NCCL is not in the folder that was named for it.$tried" >&2
  exit 2
fi

# These are often left over from another project, and must not stop a build that needs no NCCL or has another.
look_in "${NCCL_ROOT:-}" "the variable NCCL_ROOT"
passed_over=$tried
look_in "${NCCL_HOME:-}" "the variable NCCL_HOME"
passed_over=$tried
look_in "${NCCL_ON_PREFIX_PATH:-}" "CMAKE_PREFIX_PATH" # set by tutti-config.cmake
look_in "$chosen_toolkit" "the CUDA toolkit"
look_in "${VIRTUAL_ENV:-}" "the Python environment"
look_in "${CONDA_PREFIX:-}" "the conda environment"
[ -n "$chosen_toolkit" ] || look_in "$toolkit" "the CUDA toolkit"

# -H lists the headers that the compiler opens, so this honours its flags, its sysroot and CPATH.
seen=$(echo '#include <nccl.h>' | "$@" -E -H -x c++ - 2>&1 >/dev/null | sed -n 's|^\. \(.*\)/include/*nccl\.h$|\1/|p')
[ -n "$seen" ] || tried="$tried
  the system: $1 finds no nccl.h"
look_in "$seen" "the system"

wheel=$(python3 -c 'import nvidia.nccl; print(next(iter(nvidia.nccl.__path__)))' 2>/dev/null)
[ -n "$wheel" ] || tried="$tried
  NVIDIA's wheel: python3 has no package nvidia.nccl"
look_in "$wheel" "NVIDIA's wheel"

printf '%s\n' "NCCL was not found.$tried
Install it (libnccl-dev, conda's nccl, or the wheel nvidia-nccl-cu12 or -cu13), or name its folder with $option." >&2
exit 1
