# Defines attnd_grpc, and attnd_generate_proto().
find_package(Protobuf MODULE REQUIRED)
find_package(PkgConfig REQUIRED)
if(NOT ATTND_GRPC_FLAGS)
  # pkg-config takes seconds over Abseil's dependencies, and pkg_check_modules() would run it ten times.
  execute_process(COMMAND ${PKG_CONFIG_EXECUTABLE} --cflags-only-I --libs grpc++
    OUTPUT_VARIABLE flags COMMAND_ERROR_IS_FATAL ANY)
  separate_arguments(flags UNIX_COMMAND "${flags}")
  set(ATTND_GRPC_FLAGS "${flags}" CACHE INTERNAL "")
endif()
set(include_flags ${ATTND_GRPC_FLAGS})
list(FILTER include_flags INCLUDE REGEX "^-I")
set(libraries ${ATTND_GRPC_FLAGS})
list(FILTER libraries INCLUDE REGEX "^-[lL]")
# Abseil names it, but nothing here calls it, and a newer GCC's copy would become a dependency.
list(REMOVE_ITEM libraries -latomic)

add_library(attnd_grpc INTERFACE)
# grpcio brings its own gRPC, and a process that also loads the shared one crashes, so the Python
# extension links gRPC's archives. The other libraries' are not position-independent, and stay shared.
list(TRANSFORM libraries REPLACE "^-l(grpc\\+\\+|grpc|gpr|upb|address_sorting)$" "-l:lib\\1.a"
  OUTPUT_VARIABLE extension_libraries)
set(is_extension "$<BOOL:$<TARGET_PROPERTY:ATTND_IS_PYTHON_EXTENSION>>")
target_link_libraries(attnd_grpc INTERFACE
  "$<BUILD_INTERFACE:$<IF:${is_extension},${extension_libraries},${libraries}>>"
  "$<INSTALL_INTERFACE:${libraries}>")
list(TRANSFORM include_flags REPLACE "^-I" "" OUTPUT_VARIABLE include_directories)
target_include_directories(attnd_grpc SYSTEM INTERFACE ${include_directories})
target_link_libraries(attnd_grpc INTERFACE protobuf::libprotobuf)

# An object library of the messages in `root`/`name`.proto.
function(attnd_generate_proto target root name)
  set(out ${PROJECT_BINARY_DIR}/generated)
  file(MAKE_DIRECTORY ${out})
  add_custom_command(
    OUTPUT ${out}/${name}.pb.cc ${out}/${name}.pb.h
    COMMAND protobuf::protoc -I ${root} --cpp_out=${out} ${root}/${name}.proto
    DEPENDS ${root}/${name}.proto)
  attnd_add_lint_input(${target} ${out}/${name}.pb.h)
  add_library(${target} OBJECT ${out}/${name}.pb.cc)
  target_compile_options(${target} PRIVATE -fPIC ${ATTND_OPTIMIZATION})
  target_include_directories(${target} SYSTEM PUBLIC $<BUILD_INTERFACE:${out}>)
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf)
endfunction()
