// The FlashAttention loop for one AttendTask. The outer loop is over key blocks, each one or more
// KV tiles of one head. The inner loop is over query tiles: each computes its scores for the block,
// updates its online softmax and accumulates P·V. A key block stays in L2 for all query tiles, and
// the scores stay in L1.
//
// Key ranges are rounded outward to multiples of kBlock (16), and the extra keys are masked. For a
// power of two n, `x & -n` rounds x down to a multiple of n.
#pragma once

#include <cstring>

#include "kernels/cpu/isa/score_mod.h"
#include "kernels/cpu/isa/scores.h"
#include "kernels/cpu/isa/transpose.h"
#include "kernels/cpu/isa/values.h"

namespace attnd::cpu::ATTND_ISA {

class FlashLoop {
 public:
  static void Run(const AttendTask& task, Scratch& scratch) { FlashLoop(task, scratch).Attend(); }

 private:
  // The prefetch distance when a single query tile reads each key block. That case is memory-bound,
  // and a core drops prefetches that exceed its miss buffers. With a short distance, demand loads
  // throttle the core before that happens.
  static constexpr int64_t kShortPrefetchBytes = 8 << 10;
  // The target size of a key block. Two of them share L2 with the task's queries and results.
  static constexpr int64_t kKeyBlockBytes = 256 << 10;
  static constexpr int64_t kMaxBlockKvTiles = kMaxKeyBlockSize / kBlock;
  // The work between preemption checkpoints, in query tiles × keys. It takes tens of microseconds.
  static constexpr int64_t kWorkPerCheckpoint = 2048;

  // Consecutive keys of one KV head, starting at a KV tile boundary.
  struct KeyBlock {
    int64_t head;  // Relative to task.heads.begin.
    Range keys;
  };

  FlashLoop(const AttendTask& task, Scratch& scratch)
      : task_(task),
        format_(task.pages.format),
        row_count_(task.heads.size() * task.rows_per_head),
        query_tiles_per_head_(CeilDiv(task.rows_per_head, kQueryTileRows)),
        // With v_from_k, each query tile advances the prefetcher twice: for K and for its
        // transposed copy.
        reader_count_(format_.v_from_k ? 2 * query_tiles_per_head_ : query_tiles_per_head_),
        query_tile_(task, reader_count_) {
    int64_t transposed_token_bytes = 0;
    DispatchCacheType(format_.k.type, [&]<DataType kType>() {
      constexpr int64_t kOperandBytes = sizeof(typename GemmFor<kType>::Operand);
      query_bytes_ = kQueryTileRows * query_tile_.k.reduction_size * kOperandBytes;
      if (format_.v_from_k) transposed_token_bytes = query_tile_.v.column_count * kOperandBytes;
    });
    // A task with several heads alternates between them every 64 keys, which reads pages in address
    // order. A task with one head and several query tiles uses longer key blocks to amortise the
    // rescaling, unless batch invariance requires the same rounding as the other cases.
    if (task.heads.size() == 1 && query_tiles_per_head_ > 1 && !task.is_batch_invariant) {
      key_block_size_ =
          Min(kMaxKeyBlockSize,
              Max(kKvTileTokens,
                  kKeyBlockBytes / (format_.bytes() + transposed_token_bytes) & -kKvTileTokens));
    }

    // The scratch memory holds packed queries, transposed keys, lane sums and query scales.
    const int64_t all_query_bytes = task.heads.size() * query_tiles_per_head_ * query_bytes_;
    const int64_t all_transposed_bytes = key_block_size_ * transposed_token_bytes;
    queries_ =
        scratch.Reserve(all_query_bytes + all_transposed_bytes +
                        row_count_ * (query_tile_.lane_sum_count() * 4 +
                                      query_tile_.k.group_count * int64_t{sizeof(QueryScale)}));
    lane_sums_ = reinterpret_cast<float*>(queries_ + all_query_bytes + all_transposed_bytes);
    query_scales_ =
        reinterpret_cast<QueryScale*>(lane_sums_ + row_count_ * query_tile_.lane_sum_count());
    for (int64_t index = 0; index < key_block_size_ >> task.pages.kv_tile_shift; ++index) {
      transposed_tiles_[index] =
          queries_ + all_query_bytes + (index * transposed_token_bytes << task.pages.kv_tile_shift);
    }
    query_tile_.kv_tiles = kv_tiles_;
    query_tile_.value_tiles = format_.v_from_k ? transposed_tiles_ : kv_tiles_;
  }

  void Attend() {
    if (task_.keys.size() > 0) {
      const KeyBlock first = MakeKeyBlock(0, task_.keys.begin & -task_.pages.kv_tile_tokens());
      if (!PrefetchIfShort(first)) {
        PrefetchBytes(task_.pages.GetKvTile(task_.keys.begin, task_.heads.begin),
                      kShortPrefetchBytes);
      }
    }
    std::memset(lane_sums_, 0, row_count_ * query_tile_.lane_sum_count() * sizeof(float));
    std::memset(task_.result.values, 0, row_count_ * task_.result.width * sizeof(float));
    for (int64_t row = 0; row < row_count_; ++row) task_.result.stats[row] = kEmptySoftmaxStats;
    if (task_.keys.size() == 0) return;

    PrepareGemm();
    int64_t work_since_checkpoint = kWorkPerCheckpoint;
    for (KeyBlock block = MakeKeyBlock(0, task_.keys.begin & -task_.pages.kv_tile_tokens());
         block.keys.size() > 0; block = GetNextKeyBlock(block)) {
      SetPrefetchTargets(block);
      if (reader_count_ == 1) PrefetchIfShort(GetNextKeyBlock(block));
      if (format_.v_from_k) TransposeKeyBlock(block.keys);
      AttendKeyBlock(block);
      work_since_checkpoint += block.keys.size() * query_tiles_per_head_;
      if (work_since_checkpoint >= kWorkPerCheckpoint && task_.checkpoint != nullptr) {
        task_.checkpoint->YieldIfRequested();
        work_since_checkpoint = 0;
      }
    }
    for (int64_t row = 0; row < row_count_; ++row) {
      CompletePartialRow(query_tile_, lane_sums_ + row * query_tile_.lane_sum_count(),
                         task_.result.SliceFromRow(row));
    }
  }

  KeyBlock MakeKeyBlock(int64_t head, int64_t first_key) const {
    return {head, {first_key, Min(task_.keys.end, (first_key & -kKvTileTokens) + key_block_size_)}};
  }
  KeyBlock GetNextKeyBlock(const KeyBlock& block) const {
    if (block.head + 1 < task_.heads.size()) return {block.head + 1, block.keys};
    return block.keys.end < task_.keys.end ? MakeKeyBlock(0, block.keys.end) : KeyBlock{};
  }

  // Fills kv_tiles_ with the key block's KV tiles, followed by those that the prefetcher will reach
  // while the block is processed.
  void SetPrefetchTargets(KeyBlock block) {
    const bool is_short = reader_count_ == 1 && IsShort(block);
    int64_t tile_count = 0;
    const auto append_kv_tiles = [&] {
      for (int64_t key = block.keys.begin; key < block.keys.end;
           key += task_.pages.kv_tile_tokens()) {
        kv_tiles_[tile_count++] = task_.pages.GetKvTile(key, task_.heads.begin + block.head);
      }
      block = GetNextKeyBlock(block);
    };
    append_kv_tiles();
    const int64_t block_bytes = tile_count * task_.pages.kv_tile_bytes;
    // Quantised tiles take longer to compute per byte, so a longer distance does not overflow the
    // miss buffers.
    const int64_t short_distance =
        IsQuantized(format_.k.type) ? 2 * kShortPrefetchBytes : kShortPrefetchBytes;
    const int64_t distance =
        reader_count_ == 1 && !is_short ? short_distance : Max(short_distance, block_bytes);
    while (block.keys.size() > 0 && tile_count <= kMaxBlockKvTiles &&
           !(reader_count_ == 1 && IsShort(block)) &&
           tile_count * task_.pages.kv_tile_bytes < block_bytes + distance) {
      append_kv_tiles();
    }
    query_tile_.prefetcher.SetPrefetchTargets(kv_tiles_, tile_count, distance);
  }

  // Returns the key block's slots that the task uses, rounded outward to multiples of kBlock.
  Range GetUsedSlots(const KeyBlock& block) const {
    const Range keys = block.keys.Intersect(task_.keys);
    return {(keys.begin - block.keys.begin) & -kBlock,
            RoundUp(keys.end - block.keys.begin, kBlock)};
  }
  // Returns whether the key block uses at most half of a single KV tile.
  bool IsShort(const KeyBlock& block) const {
    const int64_t tile_tokens = task_.pages.kv_tile_tokens();
    return block.keys.size() > 0 && block.keys.size() <= tile_tokens &&
           2 * GetUsedSlots(block).size() <= tile_tokens;
  }

  // Prefetches a short key block directly, and returns whether it was short. Its bytes are
  // scattered through the KV tile, so the sequential prefetcher would fetch the wrong ones.
  bool PrefetchIfShort(const KeyBlock& block) const {
    if (!IsShort(block)) return false;
    std::byte* const kv_tile =
        task_.pages.GetKvTile(block.keys.begin, task_.heads.begin + block.head);
    const Range slots = GetUsedSlots(block);
    DispatchCacheType(format_.k.type, [&]<DataType kType>() {
      PrefetchElements<GemmFor<kType>>(query_tile_.k, kv_tile, {0, query_tile_.k.reduction_size},
                                       slots);
    });
    if (format_.v_from_k) return true;
    DispatchCacheType(format_.v.type, [&]<DataType kType>() {
      PrefetchElements<GemmFor<kType>>(query_tile_.v, kv_tile, slots,
                                       {0, query_tile_.v.column_count});
    });
    return true;
  }

  void TransposeKeyBlock(Range keys) {
    const int64_t tile_tokens = task_.pages.kv_tile_tokens();
    const Range slots = {task_.keys.begin & -kBlock, RoundUp(task_.keys.end, kBlock)};
    DispatchCacheType(format_.k.type, [&]<DataType kType>() {
      for (int64_t index = 0, first = keys.begin; first < keys.end; ++index, first += tile_tokens) {
        TransposeKvTile<GemmFor<kType>>(
            query_tile_.k, kv_tiles_[index],
            Range{slots.begin - first, slots.end - first}.Intersect({0, tile_tokens}),
            query_tile_.v, transposed_tiles_[index]);
      }
    });
  }

  void AttendKeyBlock(const KeyBlock& block) {
    query_tile_.block_start_key = block.keys.begin;
    const int64_t head_first_row = block.head * task_.rows_per_head;
    Range rows = {head_first_row, head_first_row};
    for (int64_t index = 0; index < query_tiles_per_head_; ++index) {
      // Rows are divided evenly, because tiles of 4 + 3 rows use the multipliers better than 6 + 1.
      rows = {rows.end, rows.end + base_tile_rows_ + (index < long_tile_count_ ? 1 : 0)};
      query_tile_.rows = task_.rows + rows.begin;
      query_tile_.queries = queries_ + (block.head * query_tiles_per_head_ + index) * query_bytes_;
      query_tile_.query_scales = query_scales_ + rows.begin * query_tile_.k.group_count;
      query_tile_.lane_sums = lane_sums_ + rows.begin * query_tile_.lane_sum_count();
      query_tile_.result = task_.result.SliceFromRow(rows.begin);
      if (block.keys.begin <= task_.keys.begin) PackAndPrefetchQueries(rows);
      AttendVisibleKeys(rows.size(), block.keys.Intersect(task_.keys));
    }
  }

  // Packs the current query tile's Q, and prefetches the next tile's.
  void PackAndPrefetchQueries(Range rows) {
    DispatchCacheType(format_.k.type,
                      [&]<DataType kType>() { PackQueries<kType>(query_tile_, rows.size()); });
    for (int64_t row = rows.end; row < Min(row_count_, rows.end + kQueryTileRows); ++row) {
      PrefetchBytes(task_.rows[row].q, format_.qk_dim * GetElementSize(task_.rows[row].q_type));
    }
  }

  // Attends to each contiguous part of `keys` that is visible to any row of the query tile.
  void AttendVisibleKeys(int64_t row_count, Range keys) {
    Range visible_keys;
    for (int64_t row = 0; row < row_count; ++row)
      visible_keys = visible_keys.BoundingRange(query_tile_.rows[row].keys);
    const bool is_last_block = visible_keys.end <= keys.end;
    visible_keys = visible_keys.Intersect(keys);
    // The output rows are scattered, so each final store would otherwise miss the cache.
    for (int64_t row = 0; is_last_block && visible_keys.size() > 0 && row < row_count; ++row) {
      PrefetchBytes(query_tile_.rows[row].out, task_.out_prefetch_bytes);
    }
    while (visible_keys.size() > 0) {
      Range run = visible_keys;
      if (query_tile_.rows[0].mask.words != nullptr) {
        run.begin = SkipMaskBlocks(row_count, visible_keys, /*should_skip_visible=*/false);
        run.end =
            SkipMaskBlocks(row_count, {run.begin, visible_keys.end}, /*should_skip_visible=*/true);
        if (run.size() == 0) return;
      }
      query_tile_.keys = {(run.begin - query_tile_.block_start_key) & -kBlock,
                          RoundUp(run.end - query_tile_.block_start_key, kBlock)};
      AttendQueryTile(row_count);
      visible_keys.begin = run.end;
    }
  }

  // Skips the leading mask blocks of `keys` while they are visible to some row (if
  // `should_skip_visible`) or to none (otherwise). Returns the first key that is not skipped.
  int64_t SkipMaskBlocks(int64_t row_count, Range keys, bool should_skip_visible) const {
    for (; keys.size() > 0; keys.begin = RoundUp(keys.begin + 1, kMaskBlock)) {
      uint64_t visible = 0;
      for (int64_t row = 0; row < row_count; ++row) {
        visible |= query_tile_.rows[row].mask.GetWord(keys.begin).visible;
      }
      if ((visible != 0) != should_skip_visible) return keys.begin;
    }
    return keys.end;
  }

  void AttendQueryTile(int64_t row_count) {
    DispatchCount<kQueryTileRows>(row_count, [&]<int kRows>() {
      DispatchCacheType(format_.k.type,
                        [&]<DataType kType>() { ComputeScores<kType, kRows>(query_tile_); });
      if (task_.softcap > 0) ApplySoftcap<kRows>(query_tile_);
    });
    ApplyBiasesAndMasks(query_tile_, row_count);
    AccumulateValues(query_tile_, row_count);
    while (query_tile_.prefetcher.PrefetchDeferred()) {
    }
  }

  const AttendTask& task_;
  const HeadFormat format_;
  const int64_t row_count_;
  const int64_t query_tiles_per_head_;
  // Each head's first long_tile_count_ query tiles have one more row than this.
  const int64_t base_tile_rows_ = task_.rows_per_head / query_tiles_per_head_;
  const int64_t long_tile_count_ = task_.rows_per_head % query_tiles_per_head_;
  // How many times each KV tile is read; see Prefetcher.
  const int64_t reader_count_;
  QueryTile query_tile_;
  int64_t key_block_size_ = kKvTileTokens;
  int64_t query_bytes_ = 0;  // The size of one query tile's packed Q.
  std::byte* queries_;
  QueryScale* query_scales_;
  float* lane_sums_;
  std::byte* kv_tiles_[2 * kMaxBlockKvTiles];
  // With v_from_k, the key block's KV tiles, transposed.
  std::byte* transposed_tiles_[kMaxBlockKvTiles];
};

}  // namespace attnd::cpu::ATTND_ISA
