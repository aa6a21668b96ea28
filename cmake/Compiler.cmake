# Checks the compiler's version, and lets programs run where the system's C++ runtime is older.
include(CheckCXXSourceCompiles)

# This also accepts Clang with GCC 16's library, which the sanitizers and the linter use.
check_cxx_source_compiles("
  #include <version>
  static_assert(_GLIBCXX_RELEASE >= 16);
  int main() {}" ATTND_HAS_GCC_16_LIBRARY)
if(NOT ATTND_HAS_GCC_16_LIBRARY)
  message(FATAL_ERROR "attnd needs GCC 16 or later, but ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}. `./run build` installs GCC 16, and so "
    "does `cmake --fresh --toolchain ${PROJECT_SOURCE_DIR}/cmake/toolchains/gcc.cmake`.")
endif()

# The programs load the compiler's runtime from this directory, in the build tree and once installed.
# Debian's libraries then use that copy too, so a process has only one.
set(ATTND_RUNTIME_DIRECTORY lib/attnd)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${ATTND_RUNTIME_DIRECTORY})
separate_arguments(flags UNIX_COMMAND "${CMAKE_CXX_FLAGS}")
foreach(name libstdc++.so.6 libgcc_s.so.1)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} ${flags} -print-file-name=${name}
    OUTPUT_VARIABLE path OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(REAL_PATH ${path} path)
  file(COPY_FILE ${path} ${PROJECT_BINARY_DIR}/${ATTND_RUNTIME_DIRECTORY}/${name} ONLY_IF_DIFFERENT)
endforeach()
