# shellcheck shell=bash disable=SC2154  # `run` sets $build.
# Finds or installs what Vulkan's build and tests need.

system_vulkan_is_new_enough() {
  local include=${VULKAN_SDK:-/usr}/include
  PATH=${VULKAN_SDK:-/usr}/bin:$PATH command -v glslc >/dev/null &&
    [[ -f $include/vulkan/vulkan_raii.hpp ]] &&
    [[ -f $include/vk_mem_alloc.h || -f $include/vma/vk_mem_alloc.h ]] &&
    (($(sed -n 's/^#define VK_HEADER_VERSION \([0-9]*\)$/\1/p' "$include/vulkan/vulkan_core.h") >= 304))
}

# Sets $vulkan_sdk to a prefix, or to an empty string if no SDK can be found or installed.
find_vulkan_sdk() {
  vulkan_sdk=${VULKAN_SDK:-/usr}
  system_vulkan_is_new_enough && return
  vulkan_sdk=$build/vulkan_sdk
  install_conda_environment vulkan_sdk 'shaderc>=2025' 'libvulkan-headers>=1.4.304' 'vulkan-memory-allocator>=3.1' && return
  vulkan_sdk=
  skip_or_fail "Building WITHOUT Vulkan: the system's SDK is missing or old, and conda-forge's could not be installed"
}

# Prints the variables, one per line, that make a program load lavapipe and the validation layer.
vulkan_test_environment() {
  local prefix=$build/vulkan_test
  if [[ -z $vulkan_sdk ]] ||
    ! install_conda_environment vulkan_test 'mesa-lavapipe>=26.2' libvulkan-loader vulkan-validation-layers; then
    skip_or_fail "Vulkan's tests will be skipped, since there is no lavapipe to run them on"
    return
  fi
  # Lavapipe needs a newer C++ library than the system's, but no other library may be loaded from this prefix.
  mkdir -p "$prefix/loaded"
  ln -sf "$prefix"/lib/{libvulkan.so.1,libstdc++.so.6,libgcc_s.so.1,libVkLayer_khronos_validation.so} "$prefix/loaded"
  # Without XDG_RUNTIME_DIR, two processes race to make Mesa's directory, and the second crashes.
  printf '%s\n' "XDG_RUNTIME_DIR=$prefix" "LD_LIBRARY_PATH=$prefix/loaded" "VK_LAYER_PATH=$prefix/share/vulkan/explicit_layer.d" \
    "VK_DRIVER_FILES=$(echo "$prefix"/share/vulkan/icd.d/lvp_icd.*.json)" \
    "MESA_SHADER_CACHE_DIR=$prefix/shader_cache" ATTND_EXPECTS_VULKAN=1
}
