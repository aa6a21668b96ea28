attnd_library(attnd_fuzz messages.cc mutator.cc script_runner.cc script.cc seeds.cc corrupting_shm_client.cc)
target_link_libraries(attnd_fuzz PUBLIC attnd_transport attnd_backends attnd_codec attnd_grpc)
target_link_options(attnd_fuzz INTERFACE LINKER:--wrap=getentropy)

attnd_test(fuzz_seeds_test seeds_test.cc)
target_link_libraries(fuzz_seeds_test PRIVATE attnd_fuzz)

# Only an address-sanitized build can link the fuzzers. Other builds define them for the linter.
function(attnd_fuzzer name transport)
  attnd_program(${name} EXCLUDE_FROM_ALL fuzzer.cc)
  target_compile_definitions(${name} PRIVATE ATTND_TRANSPORT=${transport})
  target_link_libraries(${name} PRIVATE attnd_fuzz)
  target_link_options(${name} PRIVATE -fsanitize=fuzzer)
endfunction()
attnd_fuzzer(request_fuzzer kGrpc)
attnd_fuzzer(shm_fuzzer kShm)

if(ATTND_SANITIZER STREQUAL "address")
  # Coverage of these targets guides the fuzzers. Instrumenting the kernels would slow fuzzing
  # and add little information.
  foreach(target attnd_messages attnd_codec attnd_contract attnd_core attnd_engine attnd_transport)
    # This is what -fsanitize=fuzzer-no-link adds, but that flag would need its own precompiled header.
    target_compile_options(${target}
      PRIVATE -fsanitize-coverage=inline-8bit-counters,indirect-calls,trace-cmp,pc-table)
  endforeach()
endif()
