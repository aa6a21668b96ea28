# shellcheck shell=bash disable=SC2154  # `run` sets $root, $build and $python.
# The task that runs the tests.

# parse_long_option TASK [--long]: sets $is_long. With --long, random tests use every seed.
parse_long_option() {
  is_long=${2:-}
  [[ $# -le 2 && ($is_long == '' || $is_long == --long) ]] || fail "$1 takes --long or nothing; got: ${*:2}"
  [[ ! $is_long ]] || export ATTND_LONG_TESTS=1
}

install_test_dependencies() {
  install_build_packages
  install_client_packages
  install_test_programs
  [[ ! $is_long ]] || install_kubernetes
  # The Python tests read this too, for the servers that they start on Vulkan.
  find_vulkan_sdk
  vulkan_test_environment >"$build/vulkan_test.env"
}

# Installing PyTorch mostly waits for the network, so it runs beside the compiler.
build_and_install_python_packages() {
  {
    install_model_packages
    install_development_packages
  } &
  local installer=$!
  build_programs all
  wait "$installer"
  build_python_client
}

run_cpp_tests() (
  mapfile -t variables <"$build/vulkan_test.env"
  ((${#variables[@]} == 0)) || export "${variables[@]}"
  run_ctest "$build"
)

run_python_tests() (
  cd "$root" || exit
  # Each core has a worker, so PyTorch's own threads would only spin against the others'.
  OMP_NUM_THREADS=1 PATH=$build/tools/bin:$build/deploy_tools/bin:$build/prometheus/usr/bin:$PATH \
    "$python" -m pytest --numprocesses="$(nproc)" --dist=worksteal
)

task_test() {
  parse_long_option test "$@"
  time_stage "Installing" install_test_dependencies
  time_stage "Building" build_and_install_python_packages
  [[ ! $is_long ]] || time_stage "Installing vLLM" install_vllm
  time_stage "The C++ tests" run_cpp_tests
  time_stage "The Python tests" run_python_tests
  [[ $is_long ]] || return 0
  time_stage "cross" "$root/run" cross --long
  time_stage "sanitize" "$root/run" sanitize --long
  time_stage "fuzz" "$root/run" fuzz
  time_stage "soak" "$root/run" soak
}
