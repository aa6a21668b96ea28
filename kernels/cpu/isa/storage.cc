#include "kernels/cpu/isa/storage.h"

#include "kernels/cpu/isa/append.h"

namespace attnd::cpu::ATTND_ISA {
namespace {

// Calls visit.operator()<cache type, is key>() for K, and for V unless V is read from K.
template <class Visitor>
ATTND_INLINE void ForEachMatrix(const HeadFormat& format, Visitor visit) {
  DispatchCacheType(format.k.type,
                    [&]<DataType kType>() { visit.template operator()<kType, true>(); });
  if (format.v_from_k) return;
  DispatchCacheType(format.v.type,
                    [&]<DataType kType>() { visit.template operator()<kType, false>(); });
}

// Calls visit(token_buffer, kv_tile, slot, byte_offset) for each head of K and V of a page's first
// `token_count` tokens. `byte_offset` locates the head in the serialized tokens.
template <class Visitor>
ATTND_INLINE void ForEachStoredHead(const LayerPages& page, int64_t token_count, Visitor visit) {
  ForEachMatrix(page.format, [&]<DataType kType, bool kIsKey>() {
    TokenBuffer<kType, kIsKey> token_buffer(page);
    for (int64_t head = 0; head < page.kv_heads; ++head) {
      for (int64_t token = 0; token < token_count; ++token) {
        visit(token_buffer, page.GetKvTile(token, head), page.GetTileSlot(token),
              (token * page.kv_heads + head) * page.format.bytes() +
                  (kIsKey ? 0 : page.format.k.bytes()));
      }
    }
  });
}

}  // namespace

void Append(const AppendTask& task) {
  ForEachMatrix(task.pages.format,
                [&]<DataType kType, bool kIsKey>() { Appender<kType, kIsKey>::Run(task); });
}

void CopyToken(const LayerPages& pages, int64_t source, int64_t destination) {
  ForEachMatrix(pages.format, [&]<DataType kType, bool kIsKey>() {
    TokenBuffer<kType, kIsKey> token_buffer(pages);
    for (int64_t head = 0; head < pages.kv_heads; ++head) {
      token_buffer.Load(pages.GetKvTile(source, head), pages.GetTileSlot(source));
      token_buffer.Store(pages.GetKvTile(destination, head), pages.GetTileSlot(destination));
    }
  });
}

void SerializeTokens(const LayerPages& page, int64_t token_count, std::byte* serialized) {
  ForEachStoredHead(page, token_count,
                    [&](auto& token_buffer, std::byte* kv_tile, int64_t slot, int64_t byte_offset) {
                      token_buffer.Load(kv_tile, slot);
                      token_buffer.Serialize(serialized + byte_offset);
                    });
}

void DeserializeTokens(const std::byte* serialized, int64_t token_count, const LayerPages& page) {
  ForEachStoredHead(page, token_count,
                    [&](auto& token_buffer, std::byte* kv_tile, int64_t slot, int64_t byte_offset) {
                      token_buffer.Deserialize(serialized + byte_offset);
                      token_buffer.Store(kv_tile, slot);
                    });
}

}  // namespace attnd::cpu::ATTND_ISA
