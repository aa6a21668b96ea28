# shellcheck shell=bash disable=SC2154  # `run` sets $build.

# run_fuzzer FUZZER RUNS PRESET: continues from the corpus of the previous run.
run_fuzzer() {
  local directory=$build/fuzz/$1
  mkdir -p "$directory/corpus"
  log_info "Running $1 on $2 inputs"
  with_sanitizer_options "$build/$3/bin/$1" -runs="$2" -max_len=16384 -timeout=30 \
    -entropic_scale_per_exec_time=1 -artifact_prefix="$directory/" "$directory/corpus" &>"$directory/log" || {
    tail -n 100 "$directory/log" >&2
    fail "$1 found a failure. To reproduce it: $build/$3/bin/$1 INPUT, with the input named above"
  }
  grep -E 'DONE|^Done' "$directory/log"
}

task_fuzz() {
  local runs=${1:-1000000} status=0 pid pids=() fuzzer fuzzers=(request_fuzzer shm_fuzzer)
  [[ $# -le 1 && $runs =~ ^[1-9][0-9]{0,8}$ ]] || fail "fuzz takes a count of inputs, such as 10000; got: $*"
  # Optimising and instrumenting the kernels takes minutes, which only a long run makes up for.
  local preset=address-long
  ((runs > 100000)) || preset=address
  build_sanitized "$preset" "${fuzzers[@]}"
  for fuzzer in "${fuzzers[@]}"; do
    run_fuzzer "$fuzzer" "$runs" "$preset" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  return "$status"
}
