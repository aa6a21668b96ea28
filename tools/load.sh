# shellcheck shell=bash disable=SC2154  # `run` sets $root and $python.
# The tasks that put a server under load. Each starts its own, on loopback.

run_load_program() {
  build_programs attnd
  build_python_client
  install_development_packages
  GRPC_VERBOSITY=${GRPC_VERBOSITY:-ERROR} PYTHONPATH=$root/tests:$root/tests/support "$python" "$root/benchmarks/load/$1.py" "${@:2}"
}

task_soak() { run_load_program soak "$@"; }

task_overload() { run_load_program overload "$@"; }

task_scaling() { run_load_program scaling "$@"; }
