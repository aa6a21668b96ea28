attnd_library(attnd_common cgroup.cc interval_allocator.cc random_id.cc system_info.cc text_file.cc thread_pool.cc)
target_link_libraries(attnd_common PUBLIC absl::statusor absl::str_format absl::strings Threads::Threads)

if(ATTND_SERVER)
  attnd_library(attnd_command_line flags/byte_size.cc flags/command_line.cc)
  target_link_libraries(attnd_command_line PUBLIC absl::flags_parse PRIVATE attnd_common)
endif()

if(ATTND_GRPC)
  find_package(OpenSSL REQUIRED)
  attnd_library(attnd_net net/address.cc net/credentials.cc net/shm_connection.cc net/unix_socket.cc)
  target_link_libraries(attnd_net PUBLIC attnd_common protobuf::libprotobuf OpenSSL::Crypto)
endif()
