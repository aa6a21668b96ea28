// The interface between the CPU backend and the kernels in isa/, which are compiled once for each
// instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/batch.h"
#include "kernels/numerics/merge.h"
#include "kernels/numerics/quantize.h"

namespace attnd::cpu {

// A KV tile holds one KV head of this many tokens, or of a whole page if that is smaller. One
// layer's part of a page is an array of KV tiles with the shape [token range][KV head]. A tile
// stores K and then V, each in the order in which its GEMM reads it (isa/page_layout.h), so decode
// reads a page sequentially.
inline constexpr int64_t kKvTileTokens = 64;

// The storage format of one token in a KV tile.
struct HeadFormat {
  KvHeadFormat k;
  KvHeadFormat v;  // Equal to `k` with v_from_k.
  int64_t qk_dim;
  int64_t v_dim;
  bool v_from_k;
  int64_t rotation_block;

  ATTND_INLINE int64_t bytes() const { return k.bytes() + (v_from_k ? 0 : v.bytes()); }
};

// The block table of one sequence, with the geometry that locates one layer's KV tiles.
struct LayerPages {
  HeadFormat format;
  std::byte* base;  // The pool's address plus the layer's offset within a page.
  const PageAddress* pages;
  int64_t first_page;
  int page_shift;     // log2(tokens per page)
  int kv_tile_shift;  // log2(tokens per KV tile)
  int64_t kv_tile_bytes;
  int64_t kv_heads;
  bool are_initialized;  // See BatchEntry::are_pages_initialized.

  ATTND_INLINE int64_t kv_tile_tokens() const { return int64_t{1} << kv_tile_shift; }
  // Returns the token's index within its KV tile.
  ATTND_INLINE int64_t GetTileSlot(int64_t position) const {
    return position & (kv_tile_tokens() - 1);
  }
  ATTND_INLINE std::byte* GetKvTile(int64_t position, int64_t head) const {
    const int64_t tile_index = (position & ((int64_t{1} << page_shift) - 1)) >> kv_tile_shift;
    return base + pages[(position >> page_shift) - first_page] +
           (tile_index * kv_heads + head) * kv_tile_bytes;
  }
};

struct AppendTask {
  LayerPages pages;
  TensorView k;
  TensorView v;
  Range heads;       // The KV heads to store.
  int64_t position;  // Where the first token of `k` and `v` goes in the sequence.
  KeyTransform key_transform;
};

// One query head of one token.
struct QueryRow {
  const std::byte* q;
  std::byte* out;
  DataType q_type;
  float alibi_slope;  // 0 disables ALiBi.
  int64_t position;
  Range keys;  // From its first visible key to its last.
  MaskRow mask;
  KeyTransform key_transform;  // The transform of its KV head.
  // scale × log2(e) × q·offset, the term that the key transform removes from every score. It is 0
  // unless a softcap, a sink or the LSE needs it.
  float score_offset;
};

// A callback that a long task invokes periodically, so that other work can use its core. The task's
// accumulators are untouched, so preemption does not change the result.
class Checkpoint {
 public:
  virtual void YieldIfRequested() = 0;

 protected:
  ~Checkpoint() = default;
};

// Computes the partial results of some query rows over a range of keys.
struct AttendTask {
  LayerPages pages;
  int64_t out_prefetch_bytes;  // How much of each row's `out` to prefetch for the final store.
  float scale;
  float softcap;  // 0 disables the softcap.
  TreeKeyPositions tree_positions;
  bool is_batch_invariant;
  Range keys;
  Range heads;  // KV heads.
  int64_t rows_per_head;
  const QueryRow* rows;  // [heads, rows_per_head]
  // The output, of shape [heads, rows_per_head, padded v_dim]. It must be aligned to 64 bytes.
  PartialResults result;
  Checkpoint* checkpoint = nullptr;  // Null if the task is not preemptible.
};

// Temporary memory that one worker reuses for successive tasks.
class Scratch {
 public:
  // The result is aligned to 64 bytes, and is valid until the next call.
  virtual std::byte* Reserve(int64_t bytes) = 0;

 protected:
  ~Scratch() = default;
};

// The entry points for one instruction set. isa/storage.h documents the first four.
struct Kernel {
  int64_t query_tile_rows;  // The most query rows that one GEMM microkernel computes at once.
  void (*append)(const AppendTask& task);
  void (*copy_token)(const LayerPages& pages, int64_t source, int64_t destination);
  void (*serialize)(const LayerPages& page, int64_t token_count, std::byte* serialized);
  void (*deserialize)(const std::byte* serialized, int64_t token_count, const LayerPages& page);
  void (*attend)(const AttendTask& task, Scratch& scratch);
  // Calls MergeRows.
  void (*merge)(const PartialResults& destination, const PartialResults& source, int64_t row_count);
  // Calls FinalizeRow, then stores the first `dim` elements to `out`.
  void (*finalize)(const PartialResults& row, SoftmaxStats sink, bool has_visible_keys, int64_t dim,
                   DataType out_type, std::byte* out);
};

}  // namespace attnd::cpu
