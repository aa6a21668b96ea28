// Reflection-based helpers that the seeds and the mutator apply to requests of any type.
#pragma once

#include <string>
#include <vector>

#include "attnd/v1/attnd.pb.h"

namespace attnd::fuzz {

// Returns `root` and all messages nested in it.
std::vector<google::protobuf::Message*> CollectMessages(google::protobuf::Message& root);
std::vector<v1::Tensor*> CollectTensors(google::protobuf::Message& root);

// Returns bytes that decode to magnitudes between 0.1 and 2 in every floating-point type.
std::string GenerateFiniteFloatBytes(size_t byte_count);

// Gives each small tensor that is not in shared memory the amount of data that its type and shape
// require.
void FillTensors(google::protobuf::Message& root);

}  // namespace attnd::fuzz
