// A base class for backends that observe calls or inject faults.
#pragma once

#include <memory>

#include "kernels/core/backend.h"

namespace attnd::test {

// Forwards each call to another backend. A test overrides the calls that it observes or delays.
class WrappedBackend : public Backend {
 public:
  explicit WrappedBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  const BackendInfo& info() const override { return inner_->info(); }
  int64_t GetLayerPageBytes(const LayerSpec& layer) const override {
    return inner_->GetLayerPageBytes(layer);
  }
  void Submit(const Batch& batch, Completion done) override { inner_->Submit(batch, done); }
  void MoveTokens(std::span<const TokenMoves> moves, Completion done) override {
    inner_->MoveTokens(moves, done);
  }
  void CopyPages(std::span<const PageCopy> copies, Completion done) override {
    inner_->CopyPages(copies, done);
  }
  absl::Status Download(std::span<const HostCopy> copies) override {
    return inner_->Download(copies);
  }
  absl::Status Upload(std::span<const HostCopy> copies) override { return inner_->Upload(copies); }
  void SerializePage(const LayerSpec& layer, std::byte* page, int64_t token_count,
                     std::byte* serialized_kv) const override {
    inner_->SerializePage(layer, page, token_count, serialized_kv);
  }
  void DeserializePage(const LayerSpec& layer, const std::byte* serialized_kv, int64_t token_count,
                       std::byte* page) const override {
    inner_->DeserializePage(layer, serialized_kv, token_count, page);
  }

 protected:
  const std::unique_ptr<Backend> inner_;
};

}  // namespace attnd::test
