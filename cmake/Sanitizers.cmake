# Instruments every target, if ATTND_SANITIZER names a sanitizer.
set(ATTND_SANITIZER "" CACHE STRING "address (with undefined behaviour), thread, or nothing")
if(NOT ATTND_SANITIZER)
  return()
endif()

if(ATTND_SANITIZER STREQUAL "address")
  set(flags -fsanitize=address,undefined -fno-sanitize-recover=all)
  # An index past a vector's size, but within its capacity, is invisible to the sanitizer.
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
elseif(ATTND_SANITIZER STREQUAL "thread")
  set(flags -fsanitize=thread)
else()
  message(FATAL_ERROR "ATTND_SANITIZER is \"${ATTND_SANITIZER}\"; expected address or thread")
endif()
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "ATTND_SANITIZER needs Clang; the compiler is ${CMAKE_CXX_COMPILER_ID}")
endif()
add_compile_definitions(ATTND_SANITIZED)
add_compile_options(${flags} -gline-tables-only -fno-omit-frame-pointer)
# A program that calls nothing in gRPC then does not load it.
add_link_options(${flags} LINKER:--as-needed)
