#!/bin/sh
# rename_twin.sh DOUBLE.a OUT.o
# Joins the double into one object in which NCCL's entry points begin with twin_. The simulator has their names.
set -eu
ld -r --whole-archive "$1" -o "$2"
nm --defined-only --extern-only "$2" | awk '$3 ~ /^p?nccl[A-Z]/ { print $3, "twin_" $3 }' >"$2.names"
objcopy --redefine-syms="$2.names" "$2"
