// Splits a large step into request chunks, so that transferring one overlaps computing another.
#pragma once

#include <vector>

#include "proto/api/service.h"

namespace attnd {

struct RequestChunks {
  std::vector<Step> steps;
  // For each chunk, the index that its first entry has in the original step.
  std::vector<int64_t> first_entry_indices;
};

// Splits a valid step into chunks of about `chunk_bytes`, which give the same result when they run
// in order. The first chunk lists every entry with its total token count, so that the server
// reserves pages for the whole step. A tree or a bidirectional span is never split.
RequestChunks SplitStep(Step step, const Layer& layer, int64_t chunk_bytes);

}  // namespace attnd
