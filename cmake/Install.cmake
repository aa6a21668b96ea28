# Defines the files that `cmake --install` and the Debian package install.
include(CMakePackageConfigHelpers)

install(TARGETS attnd attnctl)
install(DIRECTORY ${PROJECT_BINARY_DIR}/${ATTND_RUNTIME_DIRECTORY}/ DESTINATION ${ATTND_RUNTIME_DIRECTORY})
# CPack strips only targets, and conda-forge's runtime has 20 MB of debugging information.
install(CODE "
  file(GLOB libraries \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${ATTND_RUNTIME_DIRECTORY}/*\")
  execute_process(COMMAND ${CMAKE_STRIP} --strip-debug \${libraries} COMMAND_ERROR_IS_FATAL ANY)")
install(DIRECTORY deploy/grafana deploy/models deploy/prometheus DESTINATION share/attnd)
install(DIRECTORY docs DESTINATION share/doc/attnd)
install(FILES README.md CHANGELOG.md DESTINATION share/doc/attnd)

set_target_properties(attnd_client PROPERTIES EXPORT_NAME client)
set_target_properties(attnd_embedded PROPERTIES EXPORT_NAME embedded)
install(
  TARGETS attnd_client attnd_client_core attnd_codec attnd_common attnd_contract attnd_core attnd_grpc
    attnd_messages attnd_net
    attnd_backends attnd_embedded attnd_engine attnd_engine_factory attnd_reference attnd_vulkan
  EXPORT attndTargets
  ARCHIVE DESTINATION lib
  INCLUDES DESTINATION include include/attnd/detail)
if(TARGET attnd_vulkan_headers)
  install(TARGETS attnd_vulkan_headers EXPORT attndTargets)
endif()
install(FILES client/cpp/include/attnd/client.h embedded/include/attnd/embedded.h DESTINATION include/attnd)
install(FILES proto/attnd/v1/attnd.proto DESTINATION include/attnd/v1)
# The headers that client.h includes.
foreach(header
    common/net/credentials.h common/range.h kernels/core/data_type.h kernels/core/layer.h
    kernels/core/tensor.h kernels/numerics/convert.h kernels/numerics/data_type_traits.h
    kernels/numerics/quantize.h proto/api/block_pools.h proto/api/entry_error.h
    proto/api/limits.h proto/api/requests.h proto/api/service.h proto/api/steps.h)
  cmake_path(GET header PARENT_PATH directory)
  install(FILES ${header} DESTINATION include/attnd/detail/${directory})
endforeach()
install(EXPORT attndTargets NAMESPACE attnd:: DESTINATION lib/cmake/attnd)
write_basic_package_version_file(attndConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/attndConfig.cmake ${PROJECT_BINARY_DIR}/attndConfigVersion.cmake
  DESTINATION lib/cmake/attnd)

# These files refer to absolute paths, so only the package has them.
install(FILES deploy/systemd/attnd.service DESTINATION lib/systemd/system COMPONENT service EXCLUDE_FROM_ALL)
install(PROGRAMS deploy/systemd/attnd-generator DESTINATION lib/systemd/system-generators
  COMPONENT service EXCLUDE_FROM_ALL)
install(FILES deploy/systemd/attnd.flags DESTINATION /etc/attnd COMPONENT service EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL Unspecified service)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The attnd project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "gRPC service that holds a KV cache and computes attention")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS libvulkan1)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libabsl-dev, libgrpc++-dev, libprotobuf-dev, libssl-dev")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/deploy/systemd/conffiles)
include(CPack)
