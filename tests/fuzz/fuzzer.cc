// libFuzzer's entry points. ATTND_TRANSPORT selects which of the two fuzzers is built.
#include <filesystem>
#include <fstream>

#include "tests/fuzz/mutator.h"
#include "tests/fuzz/script_runner.h"
#include "tests/fuzz/seeds.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* bytes, size_t size, size_t max_size);

namespace attnd::fuzz {
namespace {

constexpr Transport kTransport = Transport::ATTND_TRANSPORT;

Script DecodeInput(const uint8_t* input, size_t size) {
  return ParseScript({reinterpret_cast<const char*>(input), size});
}

size_t EncodeInput(const Script& script, uint8_t* input, size_t max_size) {
  return SerializeScript(script).copy(reinterpret_cast<char*>(input), max_size);
}

}  // namespace

// If the last argument is a directory, it is the corpus, and the seeds are written to it.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  google::protobuf::SetLogHandler(nullptr);  // It would log every string that is not UTF-8.
  const std::filesystem::path corpus_directory = (*argv)[*argc - 1];
  if (!std::filesystem::is_directory(corpus_directory)) return 0;
  for (const auto& [name, script] : BuildSeeds(kTransport))
    std::ofstream(corpus_directory / name, std::ios::binary) << SerializeScript(script);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* input, size_t size) {
  static ScriptRunner runner(kTransport);
  runner.RunScript(DecodeInput(input, size));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* input, size_t size, size_t max_size,
                                          unsigned seed) {
  Script script = DecodeInput(input, size);
  Mutator(seed, LLVMFuzzerMutate).Mutate(script);
  return EncodeInput(script, input, max_size);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* input, size_t size, const uint8_t* other,
                                            size_t other_size, uint8_t* output, size_t max_size,
                                            unsigned seed) {
  Script script = DecodeInput(input, size);
  Mutator(seed, LLVMFuzzerMutate).CrossOver(script, DecodeInput(other, other_size));
  return EncodeInput(script, output, max_size);
}

}  // namespace attnd::fuzz
