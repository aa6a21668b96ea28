# It needs no gRPC. A program that also connects to servers links attnd::client as well.
attnd_library(attnd_embedded embedded.cc embedded_service.cc tensor_staging.cc)
target_include_directories(attnd_embedded PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(attnd_embedded PUBLIC attnd_client_core PRIVATE attnd_engine_factory)
add_library(attnd::embedded ALIAS attnd_embedded)
