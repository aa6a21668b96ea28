#include "client/cpp/steps/request_chunks.h"

#include <algorithm>

#include "proto/api/step_validation.h"

namespace attnd {
namespace {

// Removes up to `requested_count` leading tokens from `remainder`, and returns an entry for them.
// It takes more if that is needed to complete a tree or a span.
StepEntry TakeLeadingTokens(StepEntry& remainder, int64_t requested_count, bool advances_length) {
  StepEntry front{.sequence = remainder.sequence,
                  .position = remainder.position,
                  .version = remainder.version,
                  .tokens = std::clamp<int64_t>(requested_count, 0, remainder.tokens),
                  .total_tokens = remainder.total_tokens,
                  .layout = {.key_offset = remainder.layout.key_offset}};
  auto& [parents, spans, query_positions, key_offset] = remainder.layout;
  if (front.tokens > 0 && !parents.empty()) {
    front.tokens = remainder.tokens;
    front.layout.parents.swap(parents);
  }
  std::vector<Range> remaining_spans;
  for (const Range& span : spans) {
    if (span.begin < front.tokens) {
      front.tokens = std::max(front.tokens, span.end);
      front.layout.spans.push_back(span);
    } else {
      remaining_spans.push_back({span.begin - front.tokens, span.end - front.tokens});
    }
  }
  spans.swap(remaining_spans);
  if (!query_positions.empty()) {
    const auto boundary = query_positions.begin() + front.tokens;
    front.layout.query_positions.assign(query_positions.begin(), boundary);
    query_positions.erase(query_positions.begin(), boundary);
    // Explicit positions do not depend on how many tokens follow in later chunks.
    front.total_tokens = front.tokens;
  }
  remainder.tokens -= front.tokens;
  remainder.total_tokens -= front.tokens;
  if (advances_length) remainder.position += front.tokens;
  return front;
}

}  // namespace

RequestChunks SplitStep(Step step, const Layer& layer, int64_t chunk_bytes) {
  const int64_t total_bytes = step.tensor_bytes();
  RequestChunks chunks;
  if (total_bytes <= chunk_bytes) {
    chunks.steps.push_back(std::move(step));
    chunks.first_entry_indices.push_back(0);
    return chunks;
  }

  int64_t total_tokens = 0;
  for (const StepEntry& entry : step.entries) total_tokens += entry.tokens;
  const int64_t target_tokens = CeilDiv(total_tokens, CeilDiv(total_bytes, chunk_bytes));
  // The loop removes tokens from these entries as it assigns them to chunks.
  std::vector<StepEntry>& remainders = step.entries;
  int64_t first_unfinished_index = 0;
  for (int64_t first_token = 0; first_token < total_tokens;) {
    const bool is_first_chunk = first_token == 0;
    chunks.first_entry_indices.push_back(first_unfinished_index);
    std::vector<StepEntry> chunk_entries;
    int64_t token_count = 0;
    for (int64_t index = first_unfinished_index;
         index < std::ssize(remainders) && (token_count < target_tokens || is_first_chunk);
         ++index) {
      StepEntry& remainder = remainders[index];
      chunk_entries.push_back(TakeLeadingTokens(remainder, target_tokens - token_count,
                                                AdvancesLayerLength(step, remainder, layer)));
      token_count += chunk_entries.back().tokens;
      if (remainder.tokens == 0 && index == first_unfinished_index) ++first_unfinished_index;
    }
    chunks.steps.push_back(step.SliceTensors(first_token, token_count));
    chunks.steps.back().entries = std::move(chunk_entries);
    first_token += token_count;
  }
  return chunks;
}

}  // namespace attnd
