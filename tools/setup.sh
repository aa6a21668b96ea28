# shellcheck shell=bash disable=SC2154  # `run` sets $root, $build and $python.
# Functions that install dependencies and run builds. Each returns quickly if its work is already done.

log_info() { printf '==> %s\n' "$*" >&2; }

fail() {
  printf 'run: %s\n' "$*" >&2
  exit 1
}

# Reports that an optional dependency is missing. In CI, that is an error.
skip_or_fail() {
  [[ ${CI:-false} == false ]] || fail "$1"
  log_info "$1"
}

# time_stage NAME COMMAND...: runs the command, and prints how long it took.
time_stage() {
  local start=$SECONDS
  "${@:2}"
  log_info "$1 took $((SECONDS - start)) s"
}

# acquire_lock NAME: holds a lock until the calling subshell ends, so that tasks can run side by side.
acquire_lock() {
  mkdir -p "$build"
  exec {lock_descriptor}>"$build/.$1.lock"
  flock "$lock_descriptor"
}

install_system_packages() {
  if ! command -v dpkg-query >/dev/null; then
    log_info "This is not Debian or Ubuntu. Assuming that it has the equivalents of: $*"
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "there is no sudo; as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  log_info "Installing ${missing[*]}"
  (
    acquire_lock apt
    "${as_root[@]}" apt-get update -qq >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
  )
}

# Prints the path of a program that installs from conda-forge.
find_conda() {
  command -v micromamba || command -v mamba || command -v conda && return
  local executable=$build/micromamba platform sum
  if [[ ! -x $executable ]]; then
    case $(uname -m) in
      x86_64) platform=64 sum=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3 ;;
      aarch64) platform=aarch64 sum=9f93b974adcb4d166996af969b6cd371287d1a3e52733704727884d9b74cb7a7 ;;
      *) return 1 ;;
    esac
    install_system_packages ca-certificates curl
    log_info "Fetching micromamba"
    mkdir -p "$build"
    local releases=https://github.com/mamba-org/micromamba-releases/releases/download
    curl --silent --show-error --fail --location --connect-timeout 20 --output "$executable.part" \
      "$releases/2.9.0-0/micromamba-linux-$platform" || return 1
    sha256sum --check --quiet <<<"$sum  $executable.part" >&2 || return 1
    chmod +x "$executable.part"
    mv "$executable.part" "$executable"
  fi
  echo "$executable"
}

# install_conda_environment NAME PACKAGE...: creates the conda environment $build/NAME, unless it already has
# exactly these packages.
install_conda_environment() (
  acquire_lock conda
  local prefix=$build/$1 conda
  shift
  [[ -f $prefix/.installed && $(<"$prefix/.installed") == "$*" ]] && return
  conda=$(find_conda) || return 1
  log_info "Installing $*"
  rm -rf "$prefix"
  "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" >&2 ||
    return 1
  printf '%s' "$*" >"$prefix/.installed"
)

# Puts CMake 4.4 or later first in the path.
install_cmake() {
  local version
  version=$(cmake --version 2>/dev/null | sed -n 's/^cmake version //p') || true
  sort --check=quiet --version-sort <<<$'4.4\n'"$version" && return
  install_conda_environment cmake 'cmake>=4.4' || fail "attnd needs CMake 4.4, and conda-forge's could not be installed"
  # The prefix has other programs, such as openssl, which must not replace the system's.
  mkdir -p "$build/cmake/path"
  ln -sf "$build"/cmake/bin/{cmake,cpack,ctest} "$build/cmake/path"
  PATH=$build/cmake/path:$PATH
}

# The compiler is not among these. The presets select it with tools/find_gcc.sh.
build_packages=(binutils libc6-dev ninja-build pkg-config libabsl-dev libgrpc++-dev libprotobuf-dev
  protobuf-compiler libc-ares-dev libre2-dev libssl-dev zlib1g-dev libhwy-dev prometheus-cpp-dev
  libcurl4-openssl-dev libspdlog-dev nlohmann-json3-dev libgtest-dev libgmock-dev)

install_build_packages() {
  install_system_packages "${build_packages[@]}"
  install_cmake
}

# configure_preset PRESET DIRECTORY [OPTION...]: does nothing if these were the last arguments.
configure_preset() {
  local stamp=$2/.configured options=(--preset "$1" -DATTND_WERROR="${CI:-false}" "${@:3}")
  local toolchain previous='' fresh=()
  toolchain=$("$root/tools/find_gcc.sh")
  toolchain+=" $(cat "$root"/{CMakePresets.json,cmake/toolchains/*} | cksum)"
  [[ ! -f $stamp || ! -f $2/build.ninja ]] || previous=$(<"$stamp")
  [[ $previous != "$toolchain ${options[*]}" ]] || return 0
  # CMake's cache would keep the old compiler and flags.
  [[ $previous == "$toolchain "* ]] || fresh=(--fresh)
  cmake -S "$root" --log-level=WARNING "${fresh[@]}" "${options[@]}" >&2
  printf '%s' "$toolchain ${options[*]}" >"$stamp"
}

# build_targets DIRECTORY TARGET...
build_targets() { cmake --build "$1" --parallel "$(nproc)" --target "${@:2}" >&2; }

# run_ctest DIRECTORY [OPTION...]
run_ctest() { ctest --test-dir "$1" --output-on-failure --no-tests=error --parallel "$(nproc)" "${@:2}"; }

# configure_all_parts PRESET DIRECTORY: configures with Vulkan, and also with the Python extension if
# install_client_packages has run.
configure_all_parts() {
  install_build_packages
  find_vulkan_sdk
  local options=(-DATTND_VULKAN_SDK:PATH="$vulkan_sdk")
  [[ ! -f $build/venv/.installed-client ]] || options+=(-DATTND_PYTHON=ON -DPython_EXECUTABLE="$python")
  configure_preset "$1" "$2" "${options[@]}"
}

# build_programs TARGET...: builds CMake targets in the release configuration.
build_programs() {
  configure_all_parts release "$build"
  build_targets "$build" "$@"
}

create_venv() (
  acquire_lock venv
  install_system_packages python3-venv python3-dev ca-certificates curl
  [[ -x $build/venv/bin/pip ]] || /usr/bin/python3 -m venv "$build/venv"
  # uv unpacks PyTorch in a fraction of pip's time.
  [[ -x $build/venv/bin/uv ]] || "$python" -m pip install --quiet --disable-pip-version-check uv==0.14.1 >&2
)

# Python compiles a module at its first import, and most of PyTorch is never imported.
unset PYTHONDONTWRITEBYTECODE
# huggingface_hub's HTTP client raises OverflowError for a timeout of 2**31 milliseconds or more.
((${HF_HUB_ETAG_TIMEOUT:-0} < 2 ** 31 / 1000)) || export HF_HUB_ETAG_TIMEOUT=300
# PyTorch needs Triton, which is 1 GB, only to compile for a GPU.
pip_install() { "$build/venv/bin/uv" pip install --quiet --system-certs --python "$python" --excludes <(echo triton) "$@" >&2; }

# print_python_group NAME: prints the requirements of a dependency group in pyproject.toml.
print_python_group() {
  "$python" -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["dependency-groups"][sys.argv[1]], sep="\n")' "$1" <"$root/pyproject.toml"
}

# install_python_group NAME [OPTION...]: installs a dependency group, unless it has not changed.
install_python_group() (
  acquire_lock pip
  local stamp=$build/venv/.installed-$1 requirements
  create_venv
  requirements=$(print_python_group "$1")
  [[ -f $stamp && $(<"$stamp") == "$requirements" ]] && return
  log_info "Installing ${requirements//$'\n'/ }"
  pip_install --group "$root/pyproject.toml:$1" "${@:2}"
  printf '%s' "$requirements" >"$stamp"
)

install_client_packages() { install_python_group client; }

print_package_directory() { "$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))'; }

# Copies the Python client, which must have been built, into the environment of $python.
install_python_client() {
  local packages
  packages=$(print_package_directory)
  # CMake would not remove a module that has left the source tree.
  rm -rf "$packages/attnd"
  cmake --install "$build" --component python --prefix "$packages" >/dev/null
}

# Installs the Python client into the virtual environment, from the libraries that the programs use.
build_python_client() {
  install_client_packages
  build_programs _native
  install_python_client
}

# install_cpu_torch GROUP: installs the CPU builds of a dependency group's PyTorch packages, if their
# index is reachable. The default builds bring several gigabytes of CUDA libraries that nothing here uses.
install_cpu_torch() {
  local cpu_builds=https://download.pytorch.org/whl/cpu
  curl --silent --fail --head --max-time 10 "$cpu_builds/torch/" >/dev/null || return 0
  log_info "Installing PyTorch's CPU build"
  (acquire_lock pip && pip_install --index-url "$cpu_builds" --requirements <(print_python_group "$1" | grep ^torch)) ||
    log_info "Installing PyTorch's default build instead"
}

install_model_packages() {
  create_venv
  [[ -f $build/venv/.installed-model ]] || install_cpu_torch model
  install_python_group model
}

install_development_packages() { install_python_group development; }

install_deploy_programs() {
  install_conda_environment deploy_tools 'docker-compose>=2.24' 'kubernetes-helm>=3.14'
}

install_kubernetes() {
  install_conda_environment kubernetes 'kubernetes-server>=1.30' 'etcd>=3.5' || skip_or_fail "Continuing without a Kubernetes API server"
}

# The package is only unpacked, because installing it would start a service.
unpack_prometheus() {
  local directory=$build/prometheus package
  [[ -x $directory/usr/bin/promtool ]] && return
  log_info "Fetching Prometheus"
  mkdir -p "$directory"
  # Newer releases have promtool in a package of its own.
  for package in prometheus promtool; do
    (cd "$directory" && apt-get download -qq "$package" 2>/dev/null && dpkg-deb --extract "$package"_*.deb .) || true
  done
  [[ -x $directory/usr/bin/promtool ]]
}

# If one of these programs is missing, its tests are skipped with that reason.
install_test_programs() {
  # The Bible is public-domain text for perplexity.
  install_system_packages bible-kjv dpkg-dev file g++ openssl
  unpack_prometheus || skip_or_fail "Continuing without Prometheus"
  install_deploy_programs || skip_or_fail "Continuing without Compose and Helm"
  command -v grpcurl >/dev/null || install_conda_environment tools grpcurl || log_info "Continuing without grpcurl"
}
