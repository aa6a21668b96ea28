# shellcheck shell=bash disable=SC2154  # `run` sets $root, $build, $python and $server.
# The tasks that run vLLM. It has its own environment, because only these and the long tests need it.

vllm_venv=$build/vllm_venv
# The dependencies that vLLM needs only for a GPU, audio, video or speculative decoding.
vllm_excluded_packages=(fastsafetensors flashinfer-python humming-kernels instanttensor numba
  nvidia-cudnn-frontend nvidia-cutlass-dsl nvtx pynvvideocodec quack-kernels tilelang tokenspeed-mla
  torchaudio torchcodec)

# use_vllm_venv FUNCTION [ARGUMENT...]: calls the function with $python set to vLLM's interpreter.
use_vllm_venv() { python=$vllm_venv/bin/python "$@"; }

install_vllm_packages() (
  acquire_lock vllm
  create_venv
  local stamp=$vllm_venv/.installed requirements
  requirements="$(print_python_group vllm) $(print_python_group vllm-torch) ${vllm_excluded_packages[*]}"
  [[ -f $stamp && $(<"$stamp") == "$requirements" ]] && return
  log_info "Installing vLLM"
  "$build/venv/bin/uv" venv --quiet --clear --python "$python" "$vllm_venv"
  use_vllm_venv install_cpu_torch vllm-torch
  use_vllm_venv pip_install --group "$root/pyproject.toml:vllm" --overrides <(print_python_group vllm-torch) \
    --excludes <(printf '%s\n' "${vllm_excluded_packages[@]}")
  printf '%s' "$requirements" >"$stamp"
)

# Writes the part of the wheel's metadata through which vLLM finds the plugin.
install_entry_points() {
  local directory
  directory=$(print_package_directory)/attnd-0.dist-info
  mkdir -p "$directory"
  printf 'Metadata-Version: 2.1\nName: attnd\nVersion: 0\n' >"$directory/METADATA"
  "$python" -c 'import configparser, sys, tomllib
entry_points = configparser.ConfigParser()
entry_points.read_dict(tomllib.load(sys.stdin.buffer)["project"]["entry-points"])
entry_points.write(sys.stdout)' <"$root/pyproject.toml" >"$directory/entry_points.txt"
}

# Installs vLLM and the Python client, which must have been built.
install_vllm() {
  install_vllm_packages
  use_vllm_venv install_python_client
  use_vllm_venv install_entry_points
}

# Without the first four, vLLM reports usage, probes an external address, and binds its own sockets
# to the interface that it found.
export_vllm_environment() {
  export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
  export CUDA_VISIBLE_DEVICES=
}

# run_vllm [MODEL] [FLAG...]: starts a server too, unless ATTND_SERVER is set.
run_vllm() {
  local model=HuggingFaceTB/SmolLM2-135M-Instruct
  [[ $# == 0 || $1 == -* ]] || { model=$1 && shift; }
  if [[ ! ${ATTND_SERVER:-} ]]; then
    start_server --cache_size="${ATTND_CACHE_SIZE:-2GiB}" --backend="${ATTND_BACKEND:-auto}"
    export ATTND_SERVER=$server
  fi
  export_vllm_environment
  # A maximum length of -1 selects the longest context that fits in the pool.
  "$vllm_venv/bin/vllm" serve "$model" --host 127.0.0.1 --max-model-len=-1 "$@" &
  local pid=$!
  # vLLM stops first, so that it can release its pool. A signal interrupts the first wait.
  trap 'kill "$pid" 2>/dev/null || true' INT TERM
  wait "$pid" || wait "$pid"
}

task_serve-vllm() {
  task_build
  install_vllm
  run_vllm "$@"
}

# Builds the benchmark's baseline, the CPU attention kernel in vLLM's source distribution. The wheel
# has only CUDA kernels.
build_vllm_baseline() {
  local directory=$build/vllm_baseline requirement
  requirement=$(print_python_group vllm | grep ^vllm==)
  local archive=$directory/${requirement/==/-}.tar.gz
  if [[ ! -f $archive ]]; then
    log_info "Fetching vLLM's source distribution"
    pip_install --group "$root/pyproject.toml:vllm-source" --target "$directory/packages"
    PYTHONPATH=$directory/packages VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=${requirement#*==} \
      "$python" -m pip --python "$vllm_venv/bin/python" download --quiet --disable-pip-version-check \
      --no-deps --no-binary vllm --no-build-isolation --dest "$directory" "$requirement" >&2
  fi
  "$vllm_venv/bin/python" "$root/benchmarks/vllm/build_baseline.py" "$archive" "$directory" >&2
}

# run_vllm_benchmark [FLAG...]
run_vllm_benchmark() {
  # This holds the largest load in f32.
  local cache_gibibytes=6
  export_vllm_environment
  start_server --backend=cpu --cache_size="${cache_gibibytes}GiB"
  "$python" "$root/benchmarks/vllm/serve_throughput.py" --vllm="$vllm_venv/bin/vllm" --server="$server" \
    --cache-gibibytes="$cache_gibibytes" --baseline="$build/vllm_baseline" \
    --output-directory="$build/results/vllm" "$@"
}

task_bench-vllm() {
  task_build
  install_vllm
  install_system_packages g++
  build_vllm_baseline
  run_vllm_benchmark "$@"
}
