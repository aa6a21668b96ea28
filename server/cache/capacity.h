// Computes how many tokens a new sequence could store now, given the pool, the device and the
// tenant's quota. Results are multiples of the page size.
#pragma once

#include <cstdint>

#include "server/cache/cache_layout.h"

namespace attnd {

// Returns the limit for one forward pass or reservation, which holds every token in every layer.
int64_t CountFreeTokens(const PagePool& pool, const CacheLayout& layout);

// Returns the limit for a series of one-page forward passes, between which sliding-window layers
// free their old pages.
int64_t CountFreeContextTokens(const PagePool& pool, const CacheLayout& layout);

}  // namespace attnd
