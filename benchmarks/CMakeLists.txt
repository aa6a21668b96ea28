find_package(nlohmann_json REQUIRED)

# Times workloads in-process and through a server, and measures the roofline.
attnd_program(attnd_bench main.cc roofline.cc unary.cc)
target_link_libraries(attnd_bench
  PRIVATE attnd_commands attnd_engine attnd_backends attnd_codec attnd_command_line
    nlohmann_json::nlohmann_json)

# Measures the latency that each transport adds to a step.
attnd_program(attnd_wire_bench echo.cc wire.cc)
target_link_libraries(attnd_wire_bench
  PRIVATE attnd_commands attnd_engine attnd_backends attnd_codec attnd_command_line attnd_grpc)
