#include "kernels/plan/cascade.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "kernels/plan/segments.h"

namespace attnd {
namespace {

// An entry with more query rows per KV head than this is compute-bound, so sharing its reads would
// save no time.
constexpr int64_t kMaxCascadeRows = 32;
// A level saves each entry one read of its keys, but adds a partial result per row, which may have
// to move between cores. A short prefix would also be served from a core's cache anyway.
constexpr int64_t kMinLevelKeysPerRow = 256;
constexpr int64_t kMinLevelKeys = 512;
// A smaller saving does not cover the barrier between the prefix stage and the suffix stage.
constexpr int64_t kMinBytesSaved = 2 << 20;
// A level must hold at least 1 / kMaxLevels of its entries' keys, which bounds the partial results
// per row. The keys of a shorter level are absorbed by its child levels.
constexpr int64_t kMaxLevels = 16;

constexpr PageAddress kNoPage = -1;

// A batch entry that has enough shareable keys to join a level. Page indices count from slot 0.
struct Candidate {
  int64_t entry_index;
  const BatchEntry* entry;
  Range keys;   // All of its visible keys.
  Range pages;  // The pages that it can share.
  // The entry with the earliest first page among those that hold this entry's first page, which may
  // be this entry. Its block table stands in for the pages before `pages`.
  const BatchEntry* prefix_owner = nullptr;
  PageAddress sort_key = kNoPage;

  PageAddress GetPageAddress(int64_t page_index) const {
    if (page_index >= pages.end) return kNoPage;
    const BatchEntry& table = page_index < pages.begin ? *prefix_owner : *entry;
    return table.pages[page_index - table.first_page] + table.layer_offset;
  }
};
using Candidates = std::span<Candidate>;

bool HaveSameSortKey(const Candidate& a, const Candidate& b) { return a.sort_key == b.sort_key; }
bool HaveSameFirstPageIndex(const Candidate& a, const Candidate& b) {
  return a.pages.begin == b.pages.begin;
}

// Returns the shortest level that is worth sharing between entries of `row_count` rows each.
int64_t GetMinLevelKeys(int64_t row_count, const CascadeOptions& options) {
  return options.is_forced ? kMaskBlock : Max(kMinLevelKeys, row_count * kMinLevelKeysPerRow);
}

// Returns the first slot that is affected by the entry's append, mask or speculation tree.
int64_t GetShareableKeysEnd(const BatchEntry& entry) {
  int64_t end = entry.appended_positions().begin;
  if (entry.mask.words != nullptr) end = Min(end, entry.mask.first_block * kMaskBlock);
  if (!entry.tree_positions.nodes.empty()) end = Min(end, entry.tree_positions.first_slot);
  return end;
}

std::vector<Candidate> ListCandidates(const LayerSpec& layer, std::span<const BatchEntry> entries,
                                      const CascadeOptions& options) {
  const int64_t group_size = layer.group_size();
  const int64_t page_tokens = options.page_tokens;
  std::vector<Candidate> candidates;
  for (int64_t entry_index = 0; entry_index < std::ssize(entries); ++entry_index) {
    const BatchEntry& entry = entries[entry_index];
    const int64_t row_count = entry.query_tokens().size() * group_size;
    const int64_t min_keys = GetMinLevelKeys(row_count, options);
    if (row_count > kMaxCascadeRows || entry.length < min_keys) continue;
    const Range keys = entry.GetAllVisibleKeys(layer);
    const int64_t end_page = Min(keys.end, GetShareableKeysEnd(entry)) / page_tokens;
    if (end_page * page_tokens - keys.begin < min_keys) continue;
    candidates.push_back({entry_index, &entry, keys, {keys.begin / page_tokens, end_page}});
  }
  return candidates;
}

// Sets every candidate's prefix_owner. With a sliding window, sequences with a common prefix start
// at different pages, so each first page is matched against the block tables that start earlier.
void AssignPrefixOwners(Candidates candidates) {
  for (Candidate& candidate : candidates)
    candidate.sort_key = candidate.GetPageAddress(candidate.pages.begin);
  std::ranges::sort(candidates, {}, [](const Candidate& candidate) {
    return std::tuple(candidate.pages.begin, candidate.sort_key, candidate.entry_index);
  });
  std::vector<const Candidate*> owners;
  for (const Candidates same_start : candidates | std::views::chunk_by(HaveSameFirstPageIndex)) {
    const int64_t page_index = same_start[0].pages.begin;
    std::erase_if(owners, [&](const Candidate* owner) { return owner->pages.end <= page_index; });
    for (const Candidate* owner : owners) {
      for (Candidate& candidate : std::ranges::equal_range(
               same_start, owner->GetPageAddress(page_index), {}, &Candidate::sort_key)) {
        if (candidate.prefix_owner == nullptr) candidate.prefix_owner = owner->entry;
      }
    }
    // Among the unmatched candidates that start with the same page, the first becomes the owner.
    for (const Candidates same_page : same_start | std::views::chunk_by(HaveSameSortKey)) {
      if (same_page[0].prefix_owner != nullptr) continue;
      owners.push_back(same_page.data());
      for (Candidate& candidate : same_page) candidate.prefix_owner = same_page[0].entry;
    }
  }
}

// Traverses the prefix tree that the candidates' block tables form. It visits each shared page of
// each candidate once.
class PrefixTreeWalker {
 public:
  PrefixTreeWalker(const LayerSpec& layer, const CascadeOptions& options)
      : layer_(layer), options_(options) {}

  // Requires every candidate to have a prefix_owner. `first_entry` is the batch's first entry.
  std::vector<CascadeLevel> FindLevels(Candidates candidates, const BatchEntry* first_entry) && {
    for (Candidate& candidate : candidates)
      candidate.sort_key = candidate.prefix_owner - first_entry;
    PushChildren(candidates, 0, 0);
    while (!pending_nodes_.empty()) {
      const Node node = pending_nodes_.back();
      pending_nodes_.pop_back();
      VisitNode(node);
    }
    return std::move(levels_);
  }

 private:
  struct Node {
    // These have the same pages before `page_index`, and are sorted by their first visible key.
    Candidates members;
    int64_t page_index;
    int64_t first_key;  // The first key that no ancestor level covers.
  };

  // Pushes a node for each set of two or more members that have the same sort_key.
  void PushChildren(Candidates members, int64_t page_index, int64_t first_key) {
    std::ranges::sort(members, {}, [](const Candidate& member) {
      return std::tuple(member.sort_key, member.keys.begin, member.entry_index);
    });
    for (const Candidates child : members | std::views::chunk_by(HaveSameSortKey)) {
      if (child.size() < 2 || child[0].sort_key == kNoPage) continue;
      pending_nodes_.push_back({child, Max(page_index, child[0].pages.begin), first_key});
    }
  }

  // Advances to the page where the members diverge, adds their common keys as a level, and pushes
  // the subsets that continue to share pages.
  void VisitNode(Node node) {
    for (;; ++node.page_index) {
      const PageAddress address = node.members[0].GetPageAddress(node.page_index);
      const auto has_different_page = [&](const Candidate& member) {
        return member.GetPageAddress(node.page_index) != address;
      };
      if (address == kNoPage || std::ranges::any_of(node.members, has_different_page)) break;
    }
    // Kernels process keys in whole mask blocks, so a level ends at a mask block boundary.
    int64_t end_key = node.page_index * options_.page_tokens / kMaskBlock * kMaskBlock;
    if (options_.is_batch_invariant) end_key = GetSegment(layer_, end_key).begin;
    if (TryAddLevel(node.members, {Max(node.first_key, node.members[0].keys.begin), end_key})) {
      node.first_key = end_key;
    }
    for (Candidate& member : node.members) member.sort_key = member.GetPageAddress(node.page_index);
    PushChildren(node.members, node.page_index, node.first_key);
  }

  // Adds the level if it saves enough reads, and returns whether it did.
  bool TryAddLevel(Candidates members, Range keys) {
    if (keys.size() < GetMinLevelKeys(1, options_)) return false;
    CascadeLevel level{.keys = keys, .saved_key_count = -keys.size()};
    int64_t total_visible_keys = 0;
    for (const Candidate& member : members) {
      if (member.keys.begin >= keys.end) break;
      level.entry_indices.push_back(member.entry_index);
      total_visible_keys += member.keys.size();
      level.query_token_count += member.entry->query_tokens().size();
      level.saved_key_count += member.keys.Intersect(keys).size();
    }
    const int64_t entry_count = std::ssize(level.entry_indices);
    if (entry_count < 2) return false;
    const int64_t mean_row_count = level.query_token_count * layer_.group_size() / entry_count;
    const int64_t min_keys = Max(GetMinLevelKeys(mean_row_count, options_),
                                 total_visible_keys / entry_count / kMaxLevels);
    if (level.saved_key_count / (entry_count - 1) < min_keys) return false;
    if (!options_.is_forced && level.saved_key_count * layer_.token_bytes() < kMinBytesSaved)
      return false;
    levels_.push_back(std::move(level));
    return true;
  }

  const LayerSpec& layer_;
  const CascadeOptions& options_;
  std::vector<Node> pending_nodes_;
  std::vector<CascadeLevel> levels_;
};

}  // namespace

std::vector<CascadeLevel> FindCascadeLevels(const LayerSpec& layer,
                                            std::span<const BatchEntry> entries,
                                            const CascadeOptions& options) {
  if (entries.size() < 2 || options.page_tokens == 0) return {};
  std::vector<Candidate> candidates = ListCandidates(layer, entries, options);
  AssignPrefixOwners(candidates);
  const auto is_prefix_owner = [](const Candidate& candidate) {
    return candidate.prefix_owner == candidate.entry;
  };
  if (std::ranges::all_of(candidates, is_prefix_owner)) return {};
  return PrefixTreeWalker(layer, options).FindLevels(candidates, entries.data());
}

const std::vector<CascadeLevel>& CascadeFinder::FindLevels(const LayerSpec& layer,
                                                           std::span<const BatchEntry> entries) {
  return cache_.GetOrCompute(layer, entries,
                             [&] { return FindCascadeLevels(layer, entries, options_); });
}

int64_t CountKeysSavedByCascade(const Batch& batch, const CascadeOptions& options) {
  int64_t total = 0;
  for (const CascadeLevel& level : FindCascadeLevels(batch.layer, batch.entries, options)) {
    total += level.saved_key_count;
  }
  return total;
}

}  // namespace attnd
