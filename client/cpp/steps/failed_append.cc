#include "client/cpp/steps/failed_append.h"

#include <algorithm>

#include "absl/hash/hash.h"
#include "client/cpp/client_sequence.h"
#include "client/cpp/errors.h"
#include "common/status.h"

namespace attnd {
namespace {

size_t HashAppend(const StepArgs& args, int64_t first_token, int64_t token_count) {
  size_t hash = absl::HashOf(args.layer, token_count);
  for (const std::optional<TensorView>& input : {args.k, args.v, args.k_rope}) {
    const TensorView tensor = input.value_or(TensorView());  // An absent input has no heads.
    for (int64_t token = first_token; token < first_token + token_count; ++token) {
      for (int64_t head = 0; head < tensor.shape.heads; ++head) {
        hash = absl::HashOf(hash,
                            std::string_view(reinterpret_cast<const char*>(tensor.At(token, head)),
                                             tensor.shape.dim * GetElementSize(tensor.type)));
      }
    }
  }
  return hash;
}

// Returns whether an append to `layer` would be the first of its forward pass. If another layer is
// longer, it has already determined which tokens this layer appends. An invalid index counts too.
bool StartsForwardPass(const ClientSequence& sequence, int64_t layer)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(sequence.mutex) {
  return layer < 0 || layer >= std::ssize(sequence.lengths) ||
         sequence.lengths[layer] == std::ranges::max(sequence.lengths);
}

}  // namespace

void RecordFailedAppend(ClientSequence& sequence, int64_t layer,
                        absl::FunctionRef<std::optional<size_t>()> compute_hash) {
  MutexLock lock(sequence.mutex);
  const bool has_unstored_ids =
      sequence.token_id_count > std::ranges::max(sequence.lengths) ||
      (sequence.pending_change && std::holds_alternative<ExtendCall>(*sequence.pending_change));
  if (!has_unstored_ids || !StartsForwardPass(sequence, layer)) return;
  lock.Unlock();
  std::optional<size_t> hash = compute_hash();
  lock.Lock();
  // After two failures with different tokens, it is unknown which of them the IDs belong to.
  if (sequence.failed_append && sequence.failed_append->hash != hash) hash.reset();
  sequence.failed_append = FailedAppend{hash};
}

void RecordFailedStep(const StepArgs& args, std::span<const int64_t> token_counts,
                      std::span<ClientSequence* const> sequences) {
  if (!args.k && !args.v) return;
  const bool can_read_tensors = !token_counts.empty();
  int64_t first_token = 0;
  for (size_t index = 0; index < sequences.size(); ++index) {
    if (can_read_tensors && token_counts[index] == 0) continue;
    RecordFailedAppend(*sequences[index], args.layer, [&]() -> std::optional<size_t> {
      if (!can_read_tensors) return std::nullopt;
      return HashAppend(args, first_token, token_counts[index]);
    });
    if (can_read_tensors) first_token += token_counts[index];
  }
}

absl::Status StopCachingAfterFailure(ClientSequence& sequence) {
  if (const MutexLock lock(sequence.mutex); !sequence.failed_append) return absl::OkStatus();
  // ApplyChange would deadlock: it waits for the asynchronous step that may be calling this.
  sequence.SetPendingChange(ExtendCall::Entry{.stop_caching = true});
  ATTND_RETURN_IF_ERROR(sequence.FlushPendingChange());
  const MutexLock lock(sequence.mutex);
  sequence.failed_append.reset();
  return absl::OkStatus();
}

absl::Status StopCachingUnlessRetry(const StepArgs& args, std::span<const int64_t> token_counts,
                                    std::span<ClientSequence* const> sequences) {
  if (!args.k) return absl::OkStatus();
  int64_t first_token = 0;
  for (size_t index = 0; index < sequences.size(); first_token += token_counts[index++]) {
    ClientSequence& sequence = *sequences[index];
    std::optional<size_t> failed_hash;
    {
      const MutexLock lock(sequence.mutex);
      if (!sequence.failed_append || token_counts[index] == 0 ||
          !StartsForwardPass(sequence, args.layer))
        continue;
      failed_hash = sequence.failed_append->hash;
    }
    if (failed_hash && failed_hash == HashAppend(args, first_token, token_counts[index])) {
      const MutexLock lock(sequence.mutex);
      sequence.failed_append.reset();
    } else {
      ATTND_RETURN_IF_ERROR(AttributeToEntry(StopCachingAfterFailure(sequence), index));
    }
  }
  return absl::OkStatus();
}

}  // namespace attnd
