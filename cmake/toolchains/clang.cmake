# Selects Clang 22, with the C++ library of the compiler that gcc.cmake selects.
include(${CMAKE_CURRENT_LIST_DIR}/gcc.cmake)
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-libgcc-file-name
  OUTPUT_VARIABLE libgcc OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET libgcc PARENT_PATH gcc_directory)
set(CMAKE_CXX_COMPILER clang++-22)
set(CMAKE_CXX_FLAGS_INIT --gcc-install-dir=${gcc_directory})
set(CMAKE_LINKER_TYPE LLD)
