// Exports and imports a range of one layer's KV cache.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/core/backend.h"

namespace attnd {

// A host staging buffer between a backend's pages and the format of kv_serialization.h. To export,
// call Download and then Serialize. To import, call Deserialize and then Upload.
//
// The steps are separate because conversion takes several times as long as the copy, and only the
// copy requires the pages to stay resident.
class PageSerializer {
 public:
  // `backend` and `layer` must outlive this object.
  PageSerializer(Backend& backend, const LayerSpec& layer, Range tokens);

  // Download and Upload use only the block table of `entry`.
  absl::Status Download(const BatchEntry& entry) { return backend_.Download(ListCopies(entry)); }
  std::string Serialize();

  // Requires the token range to start at a page boundary. Upload overwrites the whole last page,
  // including any slots after the range.
  void Deserialize(const std::byte* serialized);
  absl::Status Upload(const BatchEntry& entry) { return backend_.Upload(ListCopies(entry)); }

 private:
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };

  std::byte* GetPageBuffer(int64_t page_index);
  // Counts from the page's first slot to the end of the page or of the token range.
  int64_t CountPageTokens(int64_t page_index) const {
    return Min(page_tokens_, tokens_.end - page_index * page_tokens_);
  }
  std::vector<HostCopy> ListCopies(const BatchEntry& entry);

  Backend& backend_;
  const LayerSpec& layer_;
  const Range tokens_;
  const int64_t page_tokens_;
  const int64_t page_bytes_;
  const Range pages_;
  const std::unique_ptr<CacheLine[]> buffer_;
};

}  // namespace attnd
