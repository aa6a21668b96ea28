# shellcheck shell=bash disable=SC2154  # `run` sets $root and $build.

# unpack_foreign_libraries DEBIAN_ARCHITECTURE: unpacks them into build/cross_root, so that no
# package of that architecture is installed on the system.
unpack_foreign_libraries() {
  local sysroot=$build/cross_root downloads=$build/cross_downloads
  local package packages=(libabsl-dev libatomic1 libhwy-dev libssl-dev libgtest-dev libgmock-dev)
  local stamp=$sysroot/.unpacked requested=${packages[*]}
  [[ -f $stamp && $(<"$stamp") == "$requested" ]] && return
  rm -rf "$sysroot" "$downloads"
  log_info "Fetching Debian's $1 libraries"
  mkdir -p "$downloads/lists/partial"
  local apt=(apt-get -qq -oAPT::Architecture="$1" -oAPT::Architectures="$1"
    -oDir::State::Lists="$downloads/lists" -oDir::State::Status=/dev/null -oDir::Cache="$downloads"
    -oAPT::Sandbox::User="$(id -un)")
  "${apt[@]}" update || fail "this system's package sources have no $1; Debian's do"
  # The CMake files of Abseil and Highway require their shared libraries.
  mapfile -t -O ${#packages[@]} packages < <(apt-cache "${apt[@]:2}" depends libabsl-dev libhwy-dev |
    grep -oE 'lib(absl|hwy)[0-9]\S*')
  (cd "$downloads" && "${apt[@]}" download "${packages[@]}")
  for package in "$downloads"/*.deb; do dpkg-deb --extract "$package" "$sysroot"; done
  # Abseil links this name, which is otherwise in the package of Debian's own GCC.
  ln -s libatomic.so.1 "$(dirname "$sysroot"/usr/lib/*/libatomic.so.1)/libatomic.so"
  rm -rf "$downloads"
  printf '%s' "$requested" >"$stamp"
}

# Builds tests for 64-bit Arm (or on Arm, for x86-64), and runs them under qemu.
task_cross() {
  parse_long_option cross "$@"
  local debian=arm64 conda=linux-aarch64 program=known_answers_test
  [[ $(uname -m) != aarch64 ]] || debian=amd64 conda=linux-64
  [[ ! $is_long ]] || program=conformance_test
  install_cmake
  install_system_packages clang-22 lld-22 ninja-build qemu-user "libc6-dev-$debian-cross"
  CONDA_SUBDIR=$conda install_conda_environment cross_gcc {libstdcxx,libgcc}-devel_$conda=16 ||
    fail "GCC 16's libraries for $debian could not be installed from conda-forge"
  unpack_foreign_libraries "$debian"
  configure_preset cross "$build/cross"
  build_targets "$build/cross" "$program"
  run_ctest "$build/cross" --tests-regex "$program|exports"
}
