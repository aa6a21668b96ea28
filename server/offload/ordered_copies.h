// Page copies that depend on each other, such as those of compaction.
#pragma once

#include <span>

#include "kernels/core/backend.h"

namespace attnd {

// Runs `copies` in the backend's pool as if sequentially, and blocks until they complete. Unlike in
// Backend::CopyPages, a copy may depend on earlier ones, and its destination may overlap its source
// if the destination has the lower address.
absl::Status CopyPagesInOrder(Backend& backend, std::span<const PageCopy> copies);

}  // namespace attnd
