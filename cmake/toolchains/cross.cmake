# Selects Clang 22 for 64-bit Arm, or on Arm for x86-64, with the libraries that tools/cross.sh
# unpacks. Neither Debian nor conda-forge has GCC 16 as a cross compiler.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
if(CMAKE_HOST_SYSTEM_PROCESSOR STREQUAL "aarch64")
  set(CMAKE_SYSTEM_PROCESSOR x86_64)
endif()
set(triple ${CMAKE_SYSTEM_PROCESSOR}-linux-gnu)
get_filename_component(build ${CMAKE_CURRENT_LIST_DIR}/../../build ABSOLUTE)
file(GLOB gcc_directory ${build}/cross_gcc/lib/gcc/*/*)

set(CMAKE_CXX_COMPILER clang++-22)
set(CMAKE_LINKER_TYPE LLD)
set(CMAKE_SYSROOT ${build}/cross_root)
set(CMAKE_LIBRARY_ARCHITECTURE ${triple})
set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
set(OPENSSL_USE_STATIC_LIBS ON)
string(JOIN " " CMAKE_CXX_FLAGS_INIT --target=${triple} --gcc-install-dir=${gcc_directory}
  -idirafter /usr/${triple}/include)
set(CMAKE_EXE_LINKER_FLAGS_INIT "-B/usr/${triple}/lib -L/usr/${triple}/lib")
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-${CMAKE_SYSTEM_PROCESSOR} -cpu max -L /usr/${triple}
  -E LD_LIBRARY_PATH=${gcc_directory}:${CMAKE_SYSROOT}/usr/lib/${triple})
