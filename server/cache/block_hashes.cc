#include "server/cache/block_hashes.h"

#include <openssl/sha.h>

#include <algorithm>

namespace attnd {

Digest ComputeChainedHash(const Digest& previous, std::span<const std::byte> bytes) {
  std::vector<unsigned char> message(previous.size() + bytes.size());
  std::ranges::copy(bytes,
                    reinterpret_cast<std::byte*>(std::ranges::copy(previous, message.data()).out));
  Digest digest;
  SHA256(message.data(), message.size(), digest.data());
  return digest;
}

void BlockHashChain::AppendIds(std::span<const uint32_t> new_ids) {
  ids_.insert(ids_.end(), new_ids.begin(), new_ids.end());
  while (page_count() < std::ssize(ids_) / page_tokens_) {
    digests_.push_back(ComputeChainedHash(
        digests_.back(), std::as_bytes(ids().subspan(page_count() * page_tokens_, page_tokens_))));
  }
}

void BlockHashChain::AddSpan(Range span) {
  if (span.size() < 2) return;
  auto other = spans_.upper_bound(span.begin);
  if (other != spans_.begin() && std::prev(other)->second > span.begin) --other;
  for (; other != spans_.end() && other->first < span.end; other = spans_.erase(other)) {
    span = span.BoundingRange({other->first, other->second});
  }
  spans_[span.begin] = span.end;
}

void BlockHashChain::Truncate(int64_t length) {
  if (length < std::ssize(ids_)) {
    ids_.resize(length);
    digests_.resize(length / page_tokens_ + 1);
    if (ids_.size() < ids_.capacity() / 4) ids_.shrink_to_fit();
  }
  spans_.erase(spans_.lower_bound(length), spans_.end());
  if (!spans_.empty() && spans_.rbegin()->second > length) spans_.rbegin()->second = INT64_MAX;
  MarkUnpublishedFrom(length);
}

void BlockHashChain::MarkUnpublishedFrom(int64_t position) {
  published_page_count_ = Min(published_page_count_, position / page_tokens_);
  while (!IsCacheableBoundary(published_page_count_)) --published_page_count_;
}

bool BlockHashChain::IsCacheableBoundary(int64_t boundary) const {
  const auto next_span = spans_.lower_bound(boundary * page_tokens_);
  return next_span == spans_.begin() || std::prev(next_span)->second <= boundary * page_tokens_;
}

std::vector<Range> BlockHashChain::GetSpansBetween(int64_t first_boundary,
                                                   int64_t last_boundary) const {
  std::vector<Range> spans;
  for (auto span = spans_.lower_bound(first_boundary * page_tokens_);
       span != spans_.end() && span->first < last_boundary * page_tokens_; ++span) {
    spans.push_back({span->first, span->second});
  }
  return spans;
}

}  // namespace attnd
