// The base class of the backends whose page pool is in host memory: CPU and reference.
#pragma once

#include <cstring>
#include <utility>

#include "common/system_info.h"
#include "kernels/core/backend.h"

namespace attnd {

// Implements page copies and transfers with memcpy.
class HostBackend : public Backend {
 public:
  const BackendInfo& info() const override { return info_; }

  void CopyPages(std::span<const PageCopy> copies, Completion done) override {
    for (const PageCopy& copy : copies)
      std::memcpy(pool() + copy.destination, pool() + copy.source, copy.bytes);
    done(absl::OkStatus());
  }
  absl::Status Download(std::span<const HostCopy> copies) override {
    for (const auto& [address, host] : copies)
      std::memcpy(host.data(), pool() + address, host.size());
    return absl::OkStatus();
  }
  absl::Status Upload(std::span<const HostCopy> copies) override {
    for (const auto& [address, host] : copies)
      std::memcpy(pool() + address, host.data(), host.size());
    return absl::OkStatus();
  }

 protected:
  HostBackend(BackendInfo info, HostMemory pool) : info_(std::move(info)), pool_(std::move(pool)) {}

  std::byte* pool() const { return pool_.get(); }

 private:
  BackendInfo info_;
  HostMemory pool_;
};

}  // namespace attnd
