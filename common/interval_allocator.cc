#include "common/interval_allocator.h"

#include "common/range.h"

namespace attnd {

IntervalAllocator::IntervalAllocator(int64_t bytes, int64_t extent_bytes)
    : extent_bytes_(extent_bytes) {
  while (free_bytes_ < bytes) AddInterval(free_bytes_, Min(extent_bytes, bytes - free_bytes_));
}

std::optional<int64_t> IntervalAllocator::FindBestFit(int64_t bytes) const {
  const auto interval = intervals_by_size_.lower_bound({bytes, 0});
  if (interval == intervals_by_size_.end()) return std::nullopt;
  return interval->second;
}

void IntervalAllocator::Allocate(int64_t address, int64_t bytes) {
  const auto interval = std::prev(sizes_by_address_.upper_bound(address));
  const auto [interval_begin, interval_bytes] = *interval;
  RemoveInterval(interval);
  AddInterval(interval_begin, address - interval_begin);
  AddInterval(address + bytes, interval_begin + interval_bytes - address - bytes);
}

void IntervalAllocator::Free(int64_t address, int64_t bytes) {
  int64_t begin = address;
  int64_t end = address + bytes;
  if (const auto next = sizes_by_address_.find(end);
      next != sizes_by_address_.end() && end % extent_bytes_ != 0) {
    end += next->second;
    RemoveInterval(next);
  }
  if (auto previous = sizes_by_address_.lower_bound(begin);
      previous != sizes_by_address_.begin() && begin % extent_bytes_ != 0) {
    --previous;
    if (previous->first + previous->second == begin) {
      begin = previous->first;
      RemoveInterval(previous);
    }
  }
  AddInterval(begin, end - begin);
}

void IntervalAllocator::AddInterval(int64_t address, int64_t bytes) {
  if (bytes == 0) return;
  sizes_by_address_[address] = bytes;
  intervals_by_size_.emplace(bytes, address);
  free_bytes_ += bytes;
}

void IntervalAllocator::RemoveInterval(IntervalMap::iterator interval) {
  free_bytes_ -= interval->second;
  intervals_by_size_.erase({interval->second, interval->first});
  sizes_by_address_.erase(interval);
}

}  // namespace attnd
