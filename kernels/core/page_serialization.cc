#include "kernels/core/page_serialization.h"

#include <cstring>

#include "kernels/core/kv_serialization.h"

namespace attnd {

PageSerializer::PageSerializer(Backend& backend, const LayerSpec& layer, Range tokens)
    : backend_(backend),
      layer_(layer),
      tokens_(tokens),
      page_tokens_(backend.info().page_tokens),
      page_bytes_(backend.GetLayerPageBytes(layer)),
      pages_(tokens.size() > 0
                 ? Range{tokens.begin / page_tokens_, CeilDiv(tokens.end, page_tokens_)}
                 : Range()),
      buffer_(std::make_unique_for_overwrite<CacheLine[]>(pages_.size() * page_bytes_ /
                                                          sizeof(CacheLine))) {}

std::byte* PageSerializer::GetPageBuffer(int64_t page_index) {
  return reinterpret_cast<std::byte*>(buffer_.get()) + (page_index - pages_.begin) * page_bytes_;
}

std::vector<HostCopy> PageSerializer::ListCopies(const BatchEntry& entry) {
  std::vector<HostCopy> copies;
  for (int64_t page_index = pages_.begin; page_index < pages_.end; ++page_index) {
    copies.push_back({entry.pages[page_index - entry.first_page] + entry.layer_offset,
                      {GetPageBuffer(page_index), static_cast<size_t>(page_bytes_)}});
  }
  return copies;
}

std::string PageSerializer::Serialize() {
  if (pages_.size() == 0) return {};
  const int64_t bytes_per_token = GetSerializedTokenBytes(layer_);
  // The backend serializes a page from its first slot, so the tokens before the range are removed
  // afterwards.
  const int64_t skipped_token_count = tokens_.begin % page_tokens_;
  std::string serialized((skipped_token_count + tokens_.size()) * bytes_per_token, 0);
  auto* destination = reinterpret_cast<std::byte*>(serialized.data());
  for (int64_t page_index = pages_.begin; page_index < pages_.end; ++page_index) {
    const int64_t token_count = CountPageTokens(page_index);
    backend_.SerializePage(layer_, GetPageBuffer(page_index), token_count, destination);
    destination += token_count * bytes_per_token;
  }
  serialized.erase(0, skipped_token_count * bytes_per_token);
  return serialized;
}

void PageSerializer::Deserialize(const std::byte* serialized) {
  for (int64_t page_index = pages_.begin; page_index < pages_.end; ++page_index) {
    std::memset(GetPageBuffer(page_index), 0, page_bytes_);
    backend_.DeserializePage(layer_, serialized, CountPageTokens(page_index),
                             GetPageBuffer(page_index));
    serialized += CountPageTokens(page_index) * GetSerializedTokenBytes(layer_);
  }
}

}  // namespace attnd
