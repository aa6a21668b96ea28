#!/usr/bin/env bash
# Prints the path of a g++ of version 16 or later. If $CXX and the system have none, it installs
# conda-forge's into build/gcc.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
build=$root/build
# shellcheck source=tools/setup.sh
source "$root/tools/setup.sh"

for compiler in ${CXX:+"$CXX"} g++ g++-16; do
  # Clang defines this macro as 4.
  version=$("$compiler" -E -P -x c++ - <<<__GNUC__ 2>/dev/null) || continue
  ((version < 16)) || { command -v "$compiler" && exit; }
done

cpu=$(uname -m)
install_conda_environment gcc "gxx_impl_linux-${cpu/x86_64/64}=16" ||
  fail "attnd needs GCC 16, and conda-forge's could not be installed. Install it, and set CXX to its g++."
wrapper=$build/gcc/g++
if [[ ! -x $wrapper ]]; then
  # This file would put the compiler's directory in the run path of every program.
  rm -f "$build"/gcc/lib/gcc/*/*/conda.specs
  # The system's root replaces conda-forge's, because the libraries that attnd uses are the system's.
  install /dev/stdin "$wrapper" <<TEXT
#!/bin/sh
exec "\$(dirname "\$0")/bin/$cpu-conda-linux-gnu-g++" --sysroot=/ "\$@"
TEXT
fi
echo "$wrapper"
