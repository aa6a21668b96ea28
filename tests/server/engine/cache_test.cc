// Tests PagePool and PagedSequence, mostly by running seeded random operations on them and
// comparing the result with a simple reference model.
#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <ranges>

#include "server/cache/paged_sequence.h"
#include "tests/support/matchers.h"
#include "tests/support/tensors.h"

namespace attnd::test {
namespace {

using Purpose = PagedSequence::Purpose;

// In the simulated memory, each token of each layer takes one byte.
constexpr int64_t kTokensPerPage = 4;
constexpr int64_t kCapacityBytes = 900;

// Opens, forks, truncates, reserves and appends to the sequences of three models in one pool. Each
// token is a unique number, which is written both to the simulated memory and to a reference list.
class RandomCacheTester {
 public:
  explicit RandomCacheTester(int seed) : random_(seed) {
    const std::vector<std::vector<int64_t>> windows_by_model = {
        {kMaxSequenceTokens}, {6, kMaxSequenceTokens, 6}, {1, 9}};
    for (const std::vector<int64_t>& windows : windows_by_model) {
      CacheLayout& layout =
          layouts_.emplace_back(CacheLayout{kTokensPerPage, DrawInteger(random_, 0, 5)});
      for (const int64_t window : windows) layout.AddLayer(window, kTokensPerPage);
    }
    pool_.set_listener({.on_relocate = [this](const PageRelocation& relocation) {
      std::copy_n(&memory_[relocation.copy.source], relocation.copy.bytes,
                  &memory_[relocation.copy.destination]);
    }});
  }

  void RunRandomOperation() {
    const int64_t choice = live_sequences_.empty() ? 0 : DrawInteger(random_, 0, 19);
    if (choice == 0) return OpenSequence();
    const int64_t sequence_index = DrawInteger(random_, 0, std::ssize(live_sequences_) - 1);
    TrackedSequence& sequence = live_sequences_[sequence_index];
    if (choice == 1 || live_sequences_.size() > 12) {
      live_sequences_.erase(live_sequences_.begin() + sequence_index);
    } else if (choice <= 3) {
      ForkSequence(sequence);
    } else if (choice <= 6) {
      TruncateSequence(sequence, choice == 6);
    } else if (choice == 7) {
      ReserveTokens(sequence);
    } else {
      AppendTokens(sequence.layout);
    }
  }

  // Checks that memory holds every token that a query could still attend to, and that the pool's
  // reference counts and free bytes match the block tables.
  void CheckInvariants() const {
    struct PageUse {
      PageId page;
      int64_t reference_count;
      int64_t bytes;
    };
    std::map<PageAddress, PageUse> pages;
    for (const TrackedSequence& sequence : live_sequences_) {
      for (int64_t layer = 0; layer < std::ssize(sequence.tokens); ++layer) {
        const std::vector<int64_t>& tokens = sequence.tokens[layer];
        ASSERT_EQ(sequence.paged->lengths()[layer], std::ssize(tokens));
        const auto [group, offset] = sequence.layout->layers[layer];
        const int64_t window = sequence.layout->groups[group].window;
        const int64_t page_bytes = sequence.layout->groups[group].page_bytes;
        for (int64_t position = std::max<int64_t>(0, sequence.paged->min_truncate() + 1 - window);
             position < std::ssize(tokens);) {
          const int64_t page_end = Min(std::ssize(tokens), RoundUp(position + 1, kTokensPerPage));
          ASSERT_TRUE(std::equal(tokens.begin() + position, tokens.begin() + page_end,
                                 &memory_[GetTokenAddress(sequence, layer, position)]))
              << "layer " << layer << ", position " << position;
          position = page_end;
        }
        // The layers of a group share one block table, so count it only for the first of them.
        if (offset > 0) continue;
        const BlockTable& table = sequence.paged->GetBlockTable(layer);
        ASSERT_EQ(
            table.end_page(),
            CeilDiv(std::max(sequence.paged->pass_end(), sequence.reserved_end), kTokensPerPage));
        for (const PageId page : table.pages) {
          PageUse& use = pages[pool_.GetAddress(page)];
          use = {page, use.reference_count + 1, page_bytes};
        }
      }
    }
    int64_t used_bytes = 0;
    PageAddress previous_page_end = 0;
    for (const auto& [address, use] : pages) {
      ASSERT_EQ(pool_.GetReferenceCount(use.page), use.reference_count);
      ASSERT_GE(address, previous_page_end);
      previous_page_end = address + use.bytes;
      used_bytes += use.bytes;
    }
    ASSERT_LE(previous_page_end, kCapacityBytes);
    ASSERT_EQ(pool_.used_page_count(), std::ssize(pages));
    ASSERT_EQ(pool_.free_bytes(), kCapacityBytes - used_bytes);
  }

  void ReleaseAllAndCheckForLeaks() {
    live_sequences_.clear();
    EXPECT_EQ(pool_.total_reference_count(), 0);
    EXPECT_EQ(pool_.CountAllocatablePages(kCapacityBytes), 1)
        << "a page leaked, or free intervals were not merged";
  }

  int64_t failed_allocation_count = 0;
  int64_t copy_count = 0;
  int64_t window_free_count = 0;

 private:
  // A PagedSequence and the state that it is expected to have.
  struct TrackedSequence {
    const CacheLayout* layout;
    std::unique_ptr<PagedSequence> paged;
    std::vector<std::vector<int64_t>> tokens;  // Indexed by layer, then position.
    int64_t reserved_end = 0;
  };

  int64_t GetTokenAddress(const TrackedSequence& sequence, int64_t layer, int64_t position) const {
    const BlockTable& table = sequence.paged->GetBlockTable(layer);
    return pool_.GetAddress(table.pages.at(position / kTokensPerPage - table.first_page)) +
           sequence.layout->layers[layer].offset + position % kTokensPerPage;
  }

  void OpenSequence() {
    const CacheLayout& layout = layouts_[DrawInteger(random_, 0, std::ssize(layouts_) - 1)];
    live_sequences_.push_back({&layout, std::make_unique<PagedSequence>(pool_, layout),
                               std::vector<std::vector<int64_t>>(layout.layers.size())});
  }

  void ForkSequence(const TrackedSequence& source) {
    if (source.paged->is_mid_pass()) return;
    live_sequences_.push_back(
        {source.layout, std::make_unique<PagedSequence>(source.paged.get()), source.tokens});
  }

  void TruncateSequence(TrackedSequence& sequence, bool is_single_layer) {
    PagedSequence& paged = *sequence.paged;
    const int64_t min_length = is_single_layer ? paged.pass_begin() : paged.min_truncate();
    const int64_t length = std::max(min_length, paged.pass_end() + 1 - DrawInteger(random_, 0, 12));
    const int64_t chosen_layer = DrawInteger(random_, 0, std::ssize(sequence.tokens) - 1);
    for (int64_t layer = 0; layer < std::ssize(sequence.tokens); ++layer) {
      std::vector<int64_t>& tokens = sequence.tokens[layer];
      if (!is_single_layer || layer == chosen_layer)
        tokens.resize(std::min(std::ssize(tokens), length));
    }
    if (is_single_layer) return paged.TruncateLayer(chosen_layer, length);
    paged.Truncate(length);
    sequence.reserved_end = 0;
  }

  void ReserveTokens(TrackedSequence& sequence) {
    const int64_t end = sequence.paged->pass_end() + DrawInteger(random_, 1, 40);
    if (TryAllocatePages({{sequence.paged.get(), end}}, Purpose::kReservation))
      sequence.reserved_end = std::max(sequence.reserved_end, end);
  }

  // Appends tokens to a random batch of one model's sequences. One time in ten it stops after layer
  // 0, which leaves the forward pass incomplete.
  void AppendTokens(const CacheLayout* layout) {
    std::vector<std::pair<TrackedSequence*, int64_t>> batch;
    for (TrackedSequence& sequence : live_sequences_) {
      if (sequence.layout == layout && DrawInteger(random_, 0, 2) > 0)
        batch.emplace_back(&sequence, DrawInteger(random_, 1, 9));
    }
    const bool is_complete_pass = DrawInteger(random_, 0, 9) > 0;
    for (int64_t layer = 0; layer < (is_complete_pass ? std::ssize(layout->layers) : 1); ++layer) {
      std::vector<PagedSequence::PageRequest> requests;
      for (const auto& [sequence, token_count] : batch) {
        const int64_t end = std::ssize(sequence->tokens[layer]) + token_count;
        if (end > sequence->paged->pass_end()) requests.push_back({sequence->paged.get(), end});
      }
      if (!TryAllocatePages(requests, Purpose::kForwardPass)) return;
      for (const auto& [sequence, token_count] : batch) {
        std::vector<int64_t>& tokens = sequence->tokens[layer];
        for (int64_t i = 0; i < token_count; ++i) {
          memory_[GetTokenAddress(*sequence, layer, std::ssize(tokens))] = ++last_token_;
          tokens.push_back(last_token_);
        }
        sequence->paged->AdvanceLayer(layer, std::ssize(tokens));
      }
    }
  }

  // Allocates pages and performs the copy-on-write copies, as the engine does. Returns whether the
  // allocation succeeded.
  bool TryAllocatePages(const std::vector<PagedSequence::PageRequest>& requests, Purpose purpose) {
    std::vector<int64_t> initial_min_truncates;
    initial_min_truncates.reserve(requests.size());
    for (const auto& request : requests)
      initial_min_truncates.push_back(request.sequence->min_truncate());
    const int64_t initial_free_bytes = pool_.free_bytes();
    const PagedSequence::AllocationResult result = PagedSequence::AllocatePages(requests, purpose);
    for (size_t i = 0; i < requests.size(); ++i) {
      const PagedSequence& paged = *requests[i].sequence;
      if (paged.min_truncate() == initial_min_truncates[i]) continue;
      // The sliding window has freed pages.
      ++window_free_count;
      EXPECT_TRUE(result.failed_requests.empty() && purpose == Purpose::kForwardPass);
      const auto sequence =
          std::ranges::find(live_sequences_, &paged,
                            [](const TrackedSequence& candidate) { return candidate.paged.get(); });
      EXPECT_LE(paged.min_truncate(), paged.pass_begin() - sequence->layout->rollback_tokens);
    }
    for (const PageCopy& copy : result.copies) {
      std::copy_n(&memory_[pool_.GetAddress(copy.source)], copy.bytes,
                  &memory_[pool_.GetAddress(copy.destination)]);
      pool_.ReleaseReference(copy.source);
    }
    copy_count += std::ssize(result.copies);
    if (result.failed_requests.empty()) return true;
    ++failed_allocation_count;
    EXPECT_EQ(pool_.free_bytes(), initial_free_bytes);
    return false;
  }

  std::mt19937 random_;
  PagePool pool_{kCapacityBytes};
  std::vector<CacheLayout> layouts_;
  std::vector<TrackedSequence> live_sequences_;
  std::vector<int64_t> memory_ = std::vector<int64_t>(kCapacityBytes);
  int64_t last_token_ = 0;
};

TEST(Cache, RandomOperationsMatchReferenceModelWithoutLeaks) {
  for (int seed = 0; seed < GetSeedCount(40); ++seed) {
    SCOPED_TRACE(seed);
    RandomCacheTester tester(seed);
    for (int operation = 0; operation < 3000; ++operation) {
      tester.RunRandomOperation();
      ASSERT_NO_FATAL_FAILURE(tester.CheckInvariants()) << "after operation " << operation;
    }
    tester.ReleaseAllAndCheckForLeaks();
    // Each seed must cover failed allocations, copy-on-write and pages freed by a sliding window.
    EXPECT_GT(tester.failed_allocation_count, 0);
    EXPECT_GT(tester.copy_count, 0);
    EXPECT_GT(tester.window_free_count, 0);
  }
}

TEST(Cache, FailedReleaseAndAllocateKeepsReferences) {
  using enum PagePool::AllocationError;
  PagePool pool(100);
  TenantQuota quota;
  const std::vector<PageId> pages =
      pool.ReleaseAndAllocate({}, std::vector<int64_t>{30, 30, 30}, quota).pages;
  ASSERT_EQ(pages.size(), 3);
  pool.AddReference(pages[1]);
  const std::vector<PageId> released_pages = {pages[0], pages[1], pages[1]};
  EXPECT_EQ(pool.ReleaseAndAllocate(released_pages, std::vector<int64_t>{50, 21}, quota).error,
            kFull);
  quota.limit_bytes = 99;
  EXPECT_EQ(pool.ReleaseAndAllocate(released_pages, std::vector<int64_t>{60, 10}, quota).error,
            kOverQuota);
  EXPECT_EQ(pool.free_bytes(), 10);
  EXPECT_EQ(quota.used_bytes, 90);
  EXPECT_EQ(pool.GetReferenceCount(pages[0]), 1);
  EXPECT_EQ(pool.GetReferenceCount(pages[1]), 2);
  quota.limit_bytes = 100;
  EXPECT_EQ(pool.ReleaseAndAllocate(released_pages, std::vector<int64_t>{60, 10}, quota).error,
            kNone);
  EXPECT_EQ(pool.free_bytes(), 0);
}

// Allocates and releases pages of three random sizes. Half of them stay cached after release. Each
// byte of a page holds the page's ID, so that an incorrect relocation is detected.
class FragmentationTester final : private EvictionListener {
 public:
  static constexpr int64_t kTotalBytes = 4000;

  FragmentationTester(int seed, int64_t extent_bytes)
      : random_(seed), extent_bytes_(extent_bytes), pool_(kTotalBytes, extent_bytes) {
    for (int64_t& bytes : page_sizes_)
      bytes = DrawInteger(random_, 1, DrawChoice(random_, {8, 30, 120}));
    pool_.set_listener({.on_free = [this](PageId page) { bytes_by_page_.erase(page); },
                        .on_relocate =
                            [this](const PageRelocation& relocation) {
                              const auto [source, destination, bytes] = relocation.copy;
                              EXPECT_TRUE(destination < source || destination >= source + bytes);
                              std::copy_n(&memory_[source], bytes, &memory_[destination]);
                            }});
  }

  void ReleaseRandomPages() {
    std::ranges::shuffle(live_pages_, random_);
    for (int64_t count = DrawInteger(random_, 0, std::ssize(live_pages_) / 2); count > 0; --count) {
      pool_.ReleaseReference(live_pages_.back());
      live_pages_.pop_back();
    }
  }

  // Checks that CountAllocatablePages is exact, and that less than one page per extent is unusable.
  void AllocateOneSize() {
    const int64_t bytes = page_sizes_[DrawInteger(random_, 0, std::ssize(page_sizes_) - 1)];
    const int64_t fitting_count = pool_.CountAllocatablePages(bytes);
    ASSERT_LT(pool_.free_bytes() - fitting_count * bytes,
              CeilDiv(kTotalBytes, extent_bytes_) * bytes);
    ASSERT_FALSE(TryAllocate(std::vector(fitting_count + 1, bytes)));
    ASSERT_TRUE(TryAllocate(std::vector(Min(fitting_count, DrawInteger(random_, 1, 150)), bytes)));
  }

  void AllocateMixedSizes() {
    std::vector<int64_t> sizes(DrawInteger(random_, 1, 40));
    PageCounts counts;
    for (int64_t& bytes : sizes)
      ++counts[bytes = page_sizes_[DrawInteger(random_, 0, std::ssize(page_sizes_) - 1)]];
    const bool is_expected_to_fit =
        extent_bytes_ == kTotalBytes ? std::reduce(sizes.begin(), sizes.end()) <= pool_.free_bytes()
                                     : pool_.CanAllocate(counts);
    ASSERT_EQ(TryAllocate(sizes), is_expected_to_fit);
  }

  void CheckContents() const {
    for (const auto& [page, bytes] : bytes_by_page_) {
      const PageAddress address = pool_.GetAddress(page);
      ASSERT_EQ(address / extent_bytes_, (address + bytes - 1) / extent_bytes_);
      ASSERT_EQ(std::ranges::count(std::span(memory_).subspan(address, bytes), page), bytes);
    }
  }

  const PagePool& pool() const { return pool_; }

 private:
  void OnEvicted(PageId) override { ++eviction_count_; }

  bool TryAllocate(const std::vector<int64_t>& sizes) {
    const int64_t initial_eviction_count = eviction_count_;
    const auto [error, pages] = pool_.ReleaseAndAllocate({}, sizes, quota_);
    for (const auto [page, bytes] : std::views::zip(pages, sizes)) {
      std::fill_n(&memory_[pool_.GetAddress(page)], bytes, page);
      bytes_by_page_[page] = bytes;
      live_pages_.push_back(page);
      if (DrawInteger(random_, 0, 1) == 0) pool_.MarkCached(page, *this);
    }
    if (error == PagePool::AllocationError::kNone) return true;
    EXPECT_EQ(eviction_count_, initial_eviction_count);
    return false;
  }

  std::mt19937 random_;
  const int64_t extent_bytes_;
  std::array<int64_t, 3> page_sizes_{};
  TenantQuota quota_;
  PagePool pool_;
  std::vector<PageId> memory_ = std::vector<PageId>(kTotalBytes, -1);
  std::vector<PageId> live_pages_;
  std::map<PageId, int64_t> bytes_by_page_;  // Includes cached pages with no references.
  int64_t eviction_count_ = 0;
};

TEST(Cache, FragmentedMemoryIsAllocatableAndFailedAllocationEvictsNothing) {
  int64_t relocated_bytes = 0;
  int64_t evicted_bytes = 0;
  for (int seed = 0; seed < GetSeedCount(30); ++seed) {
    SCOPED_TRACE(seed);
    FragmentationTester tester(seed, seed % 2 == 0 ? FragmentationTester::kTotalBytes : 1500);
    for (int round = 0; round < 100; ++round) {
      ASSERT_NO_FATAL_FAILURE(tester.AllocateOneSize());
      tester.ReleaseRandomPages();
      ASSERT_NO_FATAL_FAILURE(tester.AllocateMixedSizes());
      ASSERT_NO_FATAL_FAILURE(tester.CheckContents()) << "in round " << round;
    }
    relocated_bytes += tester.pool().relocated_bytes();
    evicted_bytes += tester.pool().evicted_bytes();
  }
  EXPECT_GT(relocated_bytes, 0);
  EXPECT_GT(evicted_bytes, 0);
}

TEST(Cache, AllocatingLargePageRelocatesAtMostItsSize) {
  PagePool pool(4000);
  TenantQuota quota;
  const std::vector<PageId> pages =
      pool.ReleaseAndAllocate({}, std::vector<int64_t>(1000, 4), quota).pages;
  for (const PageId page : pages | std::views::stride(50)) pool.ReleaseReference(page);
  ASSERT_EQ(pool.ReleaseAndAllocate({}, std::vector<int64_t>{40}, quota).pages.size(), 1);
  EXPECT_LE(pool.relocated_bytes(), 40);
}

}  // namespace
}  // namespace attnd::test
