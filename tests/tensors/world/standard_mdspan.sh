#!/bin/sh
# usage: standard_mdspan.sh PROGRAM  Builds the test there with clang and libc++, and runs it.
set -eu
compile="clang++-19 -std=c++23 -stdlib=libc++ -Wall -Wextra -Wpedantic -Wconversion -Werror -Iinclude"
echo '#include <mdspan>' | $compile -E -xc++ - >/dev/null 2>&1 || { echo "Skipped: it needs clang-19 and libc++-19-dev." && exit 77; }
$compile tests/tensors/world/standard_mdspan.cpp -o "$1"
exec "$1"
