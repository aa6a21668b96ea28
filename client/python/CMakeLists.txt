find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS arrays.cc native.cc structs.cc
  ${PROJECT_SOURCE_DIR}/common/flags/byte_size.cc)
attnd_target_defaults(_native)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ${ATTND_UNITY} UNITY_BUILD_BATCH_SIZE 0)
set_target_properties(_native PROPERTIES ATTND_IS_PYTHON_EXTENSION ON)
target_link_libraries(_native PRIVATE attnd::client attnd::embedded)
# The process may already have loaded the system's older C++ runtime, so the extension links its own.
# The version script hides that copy, and keeps gRPC's symbols apart from those in grpcio.
target_link_options(_native PRIVATE
  -static-libstdc++ LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
install(TARGETS _native LIBRARY DESTINATION attnd COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY attnd DESTINATION . COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)
