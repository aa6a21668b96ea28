# The flags that all targets share, and the precompiled headers that save each target from parsing them.

# -O2 compiles faster. The targets that loop over tensors ask for -O3 themselves.
set(ATTND_OPTIMIZATION $<$<CONFIG:Release>:-O2>)

# Everything that must exist before clang-tidy can parse the sources.
add_custom_target(attnd_lint_inputs)

# attnd_add_lint_input(NAME FILE) takes a file that a custom command generates.
function(attnd_add_lint_input name file)
  add_custom_target(attnd_generate_${name} DEPENDS ${file})
  add_dependencies(attnd_lint_inputs attnd_generate_${name})
endfunction()

function(attnd_target_defaults target)
  # The sources are C++23. The installed headers need only C++20, so that older compilers can use them.
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_compile_definitions(${target} PRIVATE ATTND_VERSION="${PROJECT_VERSION}")
  # Nothing reads floating-point exception flags or errno, and keeping them stops vectorisation.
  # Fusing only where the code says so makes every instruction set quantise to the same bits.
  # Programs are -fPIC too, since a precompiled header serves only the flags that it was made with.
  target_compile_options(${target} PRIVATE ${ATTND_OPTIMIZATION} -fPIC -pthread
    -Wall -Wextra -Wno-missing-field-initializers -fno-trapping-math -fno-math-errno -ffp-contract=off
    $<$<BOOL:${ATTND_WERROR}>:-Werror>)
  # GCC collects garbage only past 768 MiB, which makes large units compile faster.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=786432>)
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:Clang>:-Wthread-safety>)
  # Abseil 20220623 includes <ciso646>, which has a #warning since C++20.
  target_compile_options(${target} PUBLIC -Wno-cpp)
  # A unity build instantiates each template of the libraries once for the whole target.
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${ATTND_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# attnd_precompile_headers(NAME [HEADER...]) precompiles the commonest headers and those given, for
# the targets that this directory and its subdirectories define next.
function(attnd_precompile_headers name)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  attnd_target_defaults(${name})
  target_link_libraries(${name} PRIVATE absl::base)
  target_precompile_headers(${name} PRIVATE
    <algorithm> <chrono> <cmath> <condition_variable> <deque> <filesystem> <functional> <future> <map>
    <memory> <mutex> <random> <ranges> <set> <span> <string> <thread> <vector>
    <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h> <absl/status/statusor.h>
    <absl/strings/str_format.h> <absl/strings/str_join.h> <absl/strings/str_split.h> ${ARGN})
  add_dependencies(attnd_lint_inputs ${name})
  set(ATTND_PRECOMPILED_HEADERS ${name} PARENT_SCOPE)
endfunction()

function(attnd_use_precompiled_headers target)
  target_precompile_headers(${target} REUSE_FROM ${ATTND_PRECOMPILED_HEADERS})
endfunction()

attnd_precompile_headers(attnd_common_headers)

function(attnd_library target)
  add_library(${target} STATIC ${ARGN})
  attnd_target_defaults(${target})
  attnd_use_precompiled_headers(${target})
endfunction()

function(attnd_program target)
  add_executable(${target} ${ARGN})
  attnd_target_defaults(${target})
  attnd_use_precompiled_headers(${target})
  set_target_properties(${target} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN/../${ATTND_RUNTIME_DIRECTORY})
endfunction()
