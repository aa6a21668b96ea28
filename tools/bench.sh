# shellcheck shell=bash disable=SC2154  # `run` sets $root, $build, $python and $server.
# The benchmarks' tasks.

# run_with_server SCRIPT RESULTS [ARGUMENT...]: starts a server, and runs a script that drives attnd_bench.
run_with_server() {
  start_server --backend=cpu --cache_size=2GiB
  mkdir -p "$build/results"
  "$python" "$root/benchmarks/$1" --bench="$build/bin/attnd_bench" --server="$server" \
    --results="$build/results/$2" "${@:3}"
}

task_bench() {
  build_programs attnd attnd_bench
  install_model_packages
  # Besides NumPy, OpenVINO depends only on a telemetry package, which is left out.
  install_python_group openvino --no-deps
  local ggml=()
  if install_conda_environment llama_cpp 'llama.cpp=9222=cpu*'; then
    ggml=(--ggml="$build/llama_cpp/lib")
  else
    log_info "Continuing without llama.cpp"
  fi
  run_with_server compare.py peers.json "${ggml[@]}" "$@"
}

task_bench-sweep() {
  build_programs attnd attnd_bench
  build_python_client
  install_model_packages
  run_with_server sweep.py sweep.json "$@"
}

task_bench-chart() {
  install_python_group chart
  "$python" "$root/benchmarks/chart.py" "$build"/results/{peers,sweep}.json "$root/docs/performance.svg"
}

task_bench-wire() {
  build_programs attnd_wire_bench
  task_build
  install_model_packages
  start_server --backend=cpu --cache_size=1GiB "$@"
  "$build/bin/attnd_wire_bench" --server="$server"
  "$python" "$root/benchmarks/python_step.py" --attnctl="$build/bin/attnctl" --server="$server"
}

task_bench-model() {
  task_build
  install_model_packages
  start_server --cache_size=2GiB
  "$python" "$root/benchmarks/whole_model.py" --server="$server" "$@"
}

task_bench-long() {
  task_build
  install_model_packages
  "$python" "$root/benchmarks/long_context.py" -- "$build/bin/attnd" "$@"
}
