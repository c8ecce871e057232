#!/usr/bin/env bash
# Builds the kit, which checks its size, and runs a copy of it where NCCL and CUDA's runtime are in Python wheels.
set -euo pipefail
./run kit

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r build-kit "$work/kit"
wheels=$work/site/nvidia
mkdir -p "$wheels"/{nccl,cuda_runtime}/lib "$work/bin"
installed() { ldd build-kit/nccl_tests | awk -v name="$1" 'index($1, name) == 1 { print $3 }'; }
ln -s "$(installed libnccl.so)" "$wheels/nccl/lib"
ln -s "$(installed libcudart.so)" "$wheels/cuda_runtime/lib"
printf '#!/bin/sh\necho "GPU 0: Mock"\n' >"$work/bin/nvidia-smi"
chmod +x "$work/bin/nvidia-smi"

# Without a GPU the demo fails, but the log says what the programs load, and the summary what the suite lists.
cd "$work"
PATH=$work/bin:$PATH PYTHONPATH=$work/site LD_LIBRARY_PATH='' python3 kit/gpu smoke --out out || (($? == 1))
grep "libnccl.* => $wheels/nccl/lib/" out/smoke.log
grep "libcudart.* => $wheels/cuda_runtime/lib/" out/smoke.log
grep -E '^core .* [0-9]{2,} not run' out/summary.txt

[[ $(wc -l <kit/seeded-llama/tokens) == 16 ]]

# The programs need nothing else that the machine may lack.
for program in kit/*; do
  [[ -f $program ]] || continue
  if readelf -d "$program" | grep NEEDED | grep -vE '\[(lib(nccl|cudart|cublas|stdc\+\+|gcc_s|c|m|dl|rt|pthread)\.so|ld-linux)'; then exit 1; fi
done
