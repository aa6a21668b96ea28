# Selects GCC 16 or later. If the system has none, it is installed into the source tree's build/.
execute_process(COMMAND ${CMAKE_CURRENT_LIST_DIR}/../../tools/find_gcc.sh
  OUTPUT_VARIABLE CMAKE_CXX_COMPILER OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
