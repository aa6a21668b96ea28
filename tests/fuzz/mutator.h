// The structure-aware mutator that libFuzzer uses for scripts.
#pragma once

#include <random>

#include "tests/fuzz/script.h"

namespace attnd::fuzz {

// Mutates a script's list of calls, a request's fields, or a request's bytes. It uses only Protobuf
// reflection, so it covers new methods and fields as soon as they are added to attnd.proto.
class Mutator {
 public:
  // The signature of LLVMFuzzerMutate, which returns the new size.
  using ByteMutator = size_t (*)(uint8_t* bytes, size_t size, size_t max_size);

  Mutator(unsigned seed, ByteMutator mutate_bytes) : random_(seed), mutate_bytes_(mutate_bytes) {}

  void Mutate(Script& script);
  // Inserts one of the calls of `other` into `script`.
  void CrossOver(Script& script, const Script& other);

 private:
  using Field = google::protobuf::FieldDescriptor;
  using Message = google::protobuf::Message;

  int DrawBelow(size_t bound) { return static_cast<int>(random_() % bound); }
  bool DrawOneIn(size_t denominator) { return DrawBelow(denominator) == 0; }
  template <class List>
  auto DrawElement(const List& list) {
    return list[DrawBelow(std::size(list))];
  }
  // Favors later calls, because the earlier ones create the state that the later ones need.
  int DrawLateIndex(size_t size) { return std::max(DrawBelow(size), DrawBelow(size)); }

  void InsertCall(Script& script, const ScriptCall& call);
  void MutateCall(ScriptCall& call);
  void MutateField(Message& message);
  // Replaces one integer value in every call. The calls stay valid only if equal sizes, positions
  // and versions change together.
  void ReplaceIntegerInAllCalls(Script& script);

  void MutateBytes(std::string& bytes);
  int64_t MutateValue(int64_t value);
  float MutateValue(float value);
  std::string MutateValue(std::string value);

  std::minstd_rand random_;
  const ByteMutator mutate_bytes_;
};

}  // namespace attnd::fuzz
