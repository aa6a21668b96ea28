#include "server/engine/state/prefixes.h"

#include <algorithm>

#include "common/status.h"
#include "proto/api/entry_error.h"

namespace attnd {
namespace {

// Returns the entry's IDs beyond those that `chain` has. A retry may repeat registered IDs.
std::span<const uint32_t> GetNewIds(const ExtendCall::Entry& entry, const BlockHashChain& chain) {
  return std::span(entry.ids).subspan(
      Min(std::ssize(entry.ids), std::ssize(chain.ids()) - entry.position));
}

// Returns whether the entry's IDs leave no gap after those of `chain`, and agree where they
// overlap.
bool ContinuesChain(const ExtendCall::Entry& entry, const BlockHashChain& chain) {
  return entry.position <= std::ssize(chain.ids()) &&
         std::equal(entry.ids.begin(), entry.ids.end() - std::ssize(GetNewIds(entry, chain)),
                    chain.ids().begin() + entry.position);
}

}  // namespace

absl::StatusOr<BlockHashChain> BuildHashChain(const ModelState& model, const Prefix& prefix) {
  ATTND_RETURN_IF_ERROR(CheckRange("the number of ids", std::ssize(prefix.ids), 0, kMaxTokenIds));
  ATTND_RETURN_IF_ERROR(CheckRange("salt's length", std::ssize(prefix.salt), 0, kMaxNameBytes));
  Digest root{};
  for (const std::string* field :
       {&model.tenant, &model.spec.name, &model.spec.fingerprint, &prefix.salt}) {
    root = ComputeChainedHash(root, std::as_bytes(std::span(*field)));
  }
  BlockHashChain chain(root, model.layout.page_tokens);
  chain.AppendIds(prefix.ids);
  return chain;
}

PrefixCache::Hit FindPrefixForOpen(const ModelState& model, const BlockHashChain& chain,
                                   int64_t max_tokens, const KeyTransforms* required_transforms) {
  PrefixCache::Hit hit = model.prefix_cache->FindLongestPrefix(
      chain, Min(max_tokens, Max(0, std::ssize(chain.ids()) - 1)), required_transforms);
  if (IsWithinQuota(model, hit)) return hit;
  return model.prefix_cache->FindLongestPrefix(chain, /*max_tokens=*/0);
}

bool IsWithinQuota(const ModelState& model, const PrefixCache::Hit& hit) {
  const TenantQuota& quota = *model.layout.quota;
  return hit.idle_bytes == 0 || quota.used_bytes + hit.idle_bytes <= quota.limit_bytes;
}

absl::Status CheckPrefixCacheEnabled(const ModelState& model, std::span<const uint32_t> ids) {
  if (ids.empty() || !model.spec.fingerprint.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "token ids were given, but model %s has no fingerprint, which the prefix cache needs to "
      "distinguish weights of the same shape; set fingerprint where the model is created or in its "
      "model file, or omit the ids",
      EscapeForMessage(model.spec.name)));
}

absl::Status RegisterTokenIds(const ExtendCall& call,
                              const std::vector<SequenceState*>& sequences) {
  EntryErrorList errors;
  for (int64_t index = 0; index < std::ssize(sequences); ++index) {
    const ExtendCall::Entry& entry = call.entries[index];
    const SequenceState& sequence = *sequences[index];
    ATTND_RETURN_IF_ERROR(
        PrefixErrorPath("entries", index, CheckRange("position", entry.position, 0, kMaxTokenIds)));
    ATTND_RETURN_IF_ERROR(PrefixErrorPath(
        "entries", index,
        CheckRange("ids' count", std::ssize(entry.ids), 0, kMaxTokenIds - entry.position)));
    ATTND_RETURN_IF_ERROR(CheckPrefixCacheEnabled(*sequence.model, entry.ids));
    if (entry.version == sequence.version && ContinuesChain(entry, sequence.hash_chain)) continue;
    const int64_t registered_count = std::ssize(sequence.hash_chain.ids());
    errors.Add({index, Reason::kWrongPosition, registered_count, sequence.version},
               absl::StrFormat("position is %d at version %d; expected a position of at most %d, "
                               "version %d, and ids that match the %d already registered",
                               entry.position, entry.version, registered_count, sequence.version,
                               registered_count));
  }
  ATTND_RETURN_IF_ERROR(errors.ToStatus());

  for (size_t index = 0; index < sequences.size(); ++index) {
    const ExtendCall::Entry& entry = call.entries[index];
    SequenceState& sequence = *sequences[index];
    sequence.hash_chain.AppendIds(GetNewIds(entry, sequence.hash_chain));
    // An unbounded span makes every later page uncacheable.
    if (entry.stop_caching)
      sequence.hash_chain.AddSpan({std::ranges::max(sequence.cache.lengths()), INT64_MAX});
    sequence.PublishPages();
  }
  return absl::OkStatus();
}

}  // namespace attnd
