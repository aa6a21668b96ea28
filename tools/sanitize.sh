# shellcheck shell=bash disable=SC2154  # `run` sets $root and $build.

# build_sanitized PRESET TARGET...: builds in $build/PRESET.
build_sanitized() {
  install_build_packages
  # llvm-22 has the symbolizer, which puts names and lines in reports.
  install_system_packages clang-22 libclang-rt-22-dev lld-22 llvm-22
  configure_preset "$1" "$build/$1"
  build_targets "$build/$1" "${@:2}"
}

with_sanitizer_options() {
  ASAN_OPTIONS=detect_leaks=1 UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1 "$@"
}

# test_sanitized PRESET GTEST_FILTER PROGRAM...
test_sanitized() {
  local programs=${*:3}
  time_stage "Building for $1" build_sanitized "$1" "${@:3}"
  GTEST_FILTER=$2 time_stage "Testing $1" with_sanitizer_options \
    run_ctest "$build/$1" --tests-regex "^(${programs// /|})_"
}

task_sanitize() {
  parse_long_option sanitize "$@"
  # gRPC's libraries are not instrumented, so their locks would look like races.
  local threaded=(server_test client_test shm_test) with_grpc=(grpc_test fuzz_seeds_test)
  if [[ $is_long ]]; then
    test_sanitized address-long '*' conformance_test kernels_test "${threaded[@]}" "${with_grpc[@]}"
    test_sanitized thread '*' conformance_test kernels_test "${threaded[@]}"
  else
    # The tenants' test opens 131,072 sequences.
    local skipped='*/reference*:Tenants.TenantIsLimitedToHalfOfMaxSequences'
    test_sanitized address "-$skipped" "${threaded[@]}" "${with_grpc[@]}"
    # The random operations run on one thread.
    test_sanitized thread "-$skipped:*RandomOperations*" "${threaded[@]}"
  fi
}
