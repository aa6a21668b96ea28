// Converts or quantises new K and V, and writes them to their KV tiles.
#pragma once

#include "kernels/cpu/isa/token_buffer.h"
#include "kernels/numerics/hadamard.h"

namespace attnd::cpu::ATTND_ISA {

// Appends K or V. It queues up to kLanes items, each one head of one token, and processes them with
// one item per SIMD lane. Quantisation then needs no horizontal reduction, and consecutive keys of
// one head are stored as whole vectors.
template <DataType kType, bool kIsKey>
class Appender {
 public:
  [[gnu::noinline]] static void Run(const AppendTask& task) {
    if (task.k.shape.tokens > 0) Appender(task).AppendAll();
  }

 private:
  using Layout = GemmFor<kType>;
  using Element = Layout::Element;
  static constexpr int64_t kVectorBytes = sizeof(U32Vector);

  struct Item {
    const std::byte* values;
    std::byte* kv_tile;
    int64_t slot;
    int64_t head;
  };

  explicit Appender(const AppendTask& task)
      : task_(task),
        tensor_(kIsKey ? task.k : task.v),
        format_(kIsKey ? task.pages.format.k : task.pages.format.v),
        matrix_(kIsKey ? MatrixLayout::ForKeys(task.pages) : MatrixLayout::ForValues(task.pages)),
        token_buffer_(task.pages) {}

  ATTND_INLINE void AppendAll() {
    const LayerPages& pages = task_.pages;
    const int64_t token_count = tensor_.shape.tokens;
    const int64_t source_bytes = tensor_.shape.dim * GetElementSize(tensor_.type);
    // If the task fills whole KV tiles, each token prefetches this much of the next head's tile.
    const int64_t destination_prefetch_bytes =
        token_count == pages.kv_tile_tokens() ? format_.bytes() : 0;
    for (int64_t head = task_.heads.begin; head < task_.heads.end; ++head) {
      const std::byte* const next_matrix =
          pages.GetKvTile(task_.position, head + 1) + matrix_.scales_offset;
      for (int64_t token = 0; token < token_count; ++token) {
        if (head + 1 < task_.heads.end) {
          PrefetchBytes(tensor_.At(token, head + 1), source_bytes);
          PrefetchBytes(next_matrix + token * destination_prefetch_bytes,
                        destination_prefetch_bytes);
        }
        const int64_t position = task_.position + token;
        // In a long append, flushing at multiples of kLanes aligns the queue with the tile's
        // vectors.
        if (item_count_ == kLanes || (position % kLanes == 0 && token_count - token >= kLanes))
          Flush();
        items_[item_count_++] = {tensor_.At(token, head), pages.GetKvTile(position, head),
                                 pages.GetTileSlot(position), head};
        // A single token's packed elements are in separate cache lines, and each store would miss.
        if (token == 0) PrefetchDestination(items_[item_count_ - 1]);
      }
    }
    Flush();
  }

  ATTND_INLINE void PrefetchDestination(const Item& item) const {
    const Range slot = {item.slot, item.slot + 1};
    PrefetchElements<Layout>(matrix_, item.kv_tile,
                             kIsKey ? Range{0, matrix_.reduction_size} : slot,
                             kIsKey ? slot : Range{0, matrix_.column_count});
  }

  void Flush() {
    if (item_count_ == 0) return;
    if constexpr (IsQuantized(kType)) {
      StoreQuantized();
    } else {
      StoreFloats();
    }
    item_count_ = 0;
  }

  // Returns whether the queue holds kLanes consecutive slots of one KV tile, starting at a multiple
  // of kLanes.
  ATTND_INLINE bool IsFullAlignedVector() const {
    return item_count_ == kLanes && items_[0].slot % kLanes == 0 &&
           items_[kLanes - 1].kv_tile == items_[0].kv_tile &&
           items_[kLanes - 1].slot == items_[0].slot + kLanes - 1;
  }

  ATTND_INLINE void StoreFloats() {
    if constexpr (kIsKey && sizeof(Element) <= 4) {
      if (IsFullAlignedVector() && format_.bytes() >= kVectorBytes) return StoreTransposedKeys();
    } else if constexpr (sizeof(Element) <= 4) {
      if (IsFullAlignedVector()) return StoreWholeValueElements();
    }
    for (int64_t lane = 0; lane < item_count_; ++lane) {
      const auto [values, kv_tile, slot, head] = items_[lane];
      token_buffer_.Convert(tensor_.type, values);
      token_buffer_.ClearIfBlockStart(kv_tile, slot);
      token_buffer_.Store(kv_tile, slot);
    }
  }

  // Stores a full vector of float keys by transposing 32-bit words, each of which holds one or two
  // packed elements.
  ATTND_INLINE void StoreTransposedKeys() {
    using Float = TokenBuffer<kType, kIsKey>::Float;
    alignas(64) Float buffer[kLanes * kMaxHeadDim];
    const std::byte* keys[kLanes];
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      keys[lane] = reinterpret_cast<const std::byte*>(
          ConvertAndPad(tensor_.type, items_[lane].values, tensor_.shape.dim,
                        buffer + lane * format_.padded_dim));
    }
    const auto [values, kv_tile, slot, head] = items_[0];
    if (kLanes < kBlock) token_buffer_.ClearIfBlockStart(kv_tile, slot);
    const int64_t width = matrix_.GetBlockWidth(slot);
    const int64_t bytes = format_.bytes();
    for (int64_t offset = 0; offset < bytes; offset += kVectorBytes) {
      // The last block may overlap the previous one.
      const int64_t first = Min(offset, bytes - kVectorBytes);
      U32Vector block[kLanes];
      ATTND_UNROLL for (int i = 0; i < kLanes; ++i) {
        block[i] = LoadUnaligned<U32Vector>(keys[i] + first);
      }
      TransposeVectors<1>(block);
      Element* elements = matrix_.GetElement<Layout>(kv_tile, first / int64_t{sizeof(Float)}, slot);
      ATTND_UNROLL for (const U32Vector words : block) {
        ATTND_UNROLL for (int shift = 0; shift < 32;
                          shift += 8 * sizeof(Element), elements += width) {
          using Row [[gnu::vector_size(sizeof(Element) * kLanes)]] = Element;
          StoreUnaligned(__builtin_convertvector(words >> shift, Row), elements);
        }
      }
    }
  }

  // Stores a full vector of float values. The tokens that share a packed element are combined in
  // registers, so each element is written once and is never read.
  ATTND_INLINE void StoreWholeValueElements() {
    using Float = TokenBuffer<kType, kIsKey>::Float;
    using BitsVector [[gnu::vector_size(sizeof(Float) * kLanes)]] =
        hwy::UnsignedFromSize<sizeof(Float)>;
    using ElementVector [[gnu::vector_size(sizeof(Element) * kLanes)]] = Element;
    constexpr int kTokens = Layout::kValuesPerElement;
    const MatrixLayout matrix = matrix_;
    const auto [first_values, kv_tile, slot, head] = items_[0];
    if (kLanes < kBlock) token_buffer_.ClearIfBlockStart(kv_tile, slot);
    for (int64_t lane = 0; lane < kLanes; lane += kTokens) {
      alignas(64) Float buffers[kTokens][kMaxHeadDim];
      const Float* values[kTokens];
      for (int token = 0; token < kTokens; ++token) {
        values[token] = ConvertAndPad(tensor_.type, items_[lane + token].values, tensor_.shape.dim,
                                      buffers[token]);
      }
      for (int64_t column = 0; column < matrix.column_count;) {
        Element* destination = matrix.GetElement<Layout>(kv_tile, slot + lane, column);
        const int64_t block_end = column + matrix.GetBlockWidth(column);
        for (; column < block_end; column += kLanes, destination += kLanes) {
          ElementVector elements = {};
          ATTND_UNROLL for (int token = 0; token < kTokens; ++token) {
            const auto bits = LoadUnaligned<BitsVector>(values[token] + column);
            elements |= __builtin_convertvector(bits, ElementVector) << Layout::GetBitOffset(token);
          }
          StoreUnaligned(elements, destination);
        }
      }
    }
  }

  ATTND_INLINE void StoreQuantized() {
    // Each array has one vector per dimension or group, with one item per lane.
    F32Vector values[kMaxHeadDim];
    U32Vector codes[kMaxHeadDim];
    U32Vector scales[kMaxHeadDim / KvHeadFormat::kKeyGroupSize];
    LoadTransposed(values);
    if (kIsKey) ApplyRotation(values, format_.padded_dim, task_.pages.format.rotation_block);
    KvHeadFormat format = format_;
    format.type = kType;  // This makes the type a compile-time constant.
    Quantize(format, values, codes, scales);
    if constexpr (kIsKey) {
      StoreKeyCodes(codes, scales);
    } else {
      StoreValueCodes(codes, scales);
    }
  }

  // Loads the queued items, so that values[d] has dimension d of each item.
  ATTND_INLINE void LoadTransposed(F32Vector* values) const {
    const int64_t padded_dim = format_.padded_dim;
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      alignas(64) float floats[kMaxHeadDim];
      // Unused lanes repeat the last item.
      if (lane < item_count_) {
        LoadPaddedHead(tensor_.type, items_[lane].values, tensor_.shape.dim, kIsKey, floats);
        if (kIsKey) task_.key_transform.SelectHead(items_[lane].head).TransformKey(floats);
      }
      for (int64_t first = 0; first < padded_dim; first += kLanes) {
        values[first + lane] = lane < item_count_ ? LoadUnaligned<F32Vector>(floats + first)
                                                  : values[first + lane - 1];
      }
    }
    TransposeBlocks(values);
  }

  // Transposes each consecutive block of kLanes vectors.
  template <class Vector>
  ATTND_INLINE void TransposeBlocks(Vector* vectors) const {
    for (int64_t first = 0; first < format_.padded_dim; first += kLanes) {
      U32Vector block[kLanes];
      ATTND_UNROLL for (int i = 0; i < kLanes; ++i) {
        block[i] = CastBits<U32Vector>(vectors[first + i]);
      }
      TransposeVectors<1>(block);
      ATTND_UNROLL for (int i = 0; i < kLanes; ++i) vectors[first + i] = CastBits<Vector>(block[i]);
    }
  }

  ATTND_INLINE void StoreKeyCodes(U32Vector* codes, const U32Vector* scales) const {
    const int64_t element_count = format_.padded_dim / Layout::kValuesPerElement;
    for (int64_t index = 0; index < element_count; ++index) {
      U32Vector element = {};
      ATTND_UNROLL for (int reduction_index = 0; reduction_index < Layout::kValuesPerElement;
                        ++reduction_index) {
        element |= codes[index * Layout::kValuesPerElement + reduction_index]
                   << Layout::GetBitOffset(reduction_index);
      }
      codes[index] = element;
    }
    // Stores the items from `lane` on: one if Chunk is uint32_t, or kLanes if it is U32Vector.
    const auto store = [&]<class Chunk>(int64_t lane) {
      const auto [values, kv_tile, slot, head] = items_[lane];
      const auto load_chunk = [&](const U32Vector& words) {
        return LoadUnaligned<Chunk>(reinterpret_cast<const uint32_t*>(&words) + lane);
      };
      token_buffer_.ClearIfBlockStart(kv_tile, slot);
      uint32_t* const destination = matrix_.GetElement<Layout>(kv_tile, 0, slot);
      const int64_t width = matrix_.GetBlockWidth(slot);
      for (int64_t index = 0; index < element_count; ++index)
        StoreUnaligned(load_chunk(codes[index]), destination + index * width);
      for (int64_t group = 0; group < matrix_.group_count; ++group) {
        StoreUnaligned(load_chunk(scales[group]),
                       matrix_.GetPackedScale(kv_tile, task_.pages, group, slot));
      }
    };
    if (IsFullAlignedVector()) return store.template operator()<U32Vector>(0);
    for (int64_t lane = 0; lane < item_count_; ++lane) store.template operator()<uint32_t>(lane);
  }

  ATTND_INLINE void StoreValueCodes(U32Vector* codes, const U32Vector* scales) const {
    TransposeBlocks(codes);
    const MatrixLayout matrix = matrix_;
    // Stores kTokens items from `lane` on: either one, or all that share a packed element.
    const auto store = [&]<int kTokens>(int64_t lane) {
      const auto [values, kv_tile, slot, head] = items_[lane];
      if (kTokens == 1 || kLanes < kBlock) token_buffer_.ClearIfBlockStart(kv_tile, slot);
      const int shift = Layout::GetBitOffset(slot);
      for (int64_t first = 0; first < matrix.column_count; first += kLanes) {
        uint32_t* const destination = matrix.GetElement<Layout>(kv_tile, slot, first);
        U32Vector elements = kTokens == 1
                                 ? LoadUnaligned<U32Vector>(destination) & ~(Layout::kMask << shift)
                                 : U32Vector{};
        ATTND_UNROLL for (int token = 0; token < kTokens; ++token) {
          elements |= codes[first + lane + token]
                      << (kTokens == 1 ? shift : Layout::GetBitOffset(token));
        }
        StoreUnaligned(elements, destination);
      }
      for (int64_t group = 0; group < matrix.group_count; ++group) {
        std::memcpy(matrix.GetPackedScale(kv_tile, task_.pages, group, slot),
                    reinterpret_cast<const uint32_t*>(scales + group) + lane,
                    kTokens * sizeof(uint32_t));
      }
    };
    if (kLanes >= Layout::kValuesPerElement && IsFullAlignedVector()) {
      for (int64_t lane = 0; lane < kLanes; lane += Layout::kValuesPerElement)
        store.template operator()<Layout::kValuesPerElement>(lane);
    } else {
      for (int64_t lane = 0; lane < item_count_; ++lane) store.template operator()<1>(lane);
    }
  }

  const AppendTask& task_;
  const TensorView& tensor_;
  const KvHeadFormat format_;
  const MatrixLayout matrix_;
  TokenBuffer<kType, kIsKey> token_buffer_;
  Item items_[kLanes];
  int64_t item_count_ = 0;
};

}  // namespace attnd::cpu::ATTND_ISA
