#!/usr/bin/env bash
# usage: exports_test.sh NM INSTRUCTION_SET OBJECT...
# Fails if an object file exports a function outside its instruction set's namespace. The linker could
# choose that copy for all callers, which would crash processors that lack the instruction set.
set -euo pipefail
symbols=$("$1" --defined-only --extern-only --demangle "${@:3}")
grep -q "attnd::cpu::$2::kKernel" <<<"$symbols"
! grep -E '^[0-9a-f]+ [TW] ' <<<"$symbols" | grep -v "attnd::cpu::$2::"
