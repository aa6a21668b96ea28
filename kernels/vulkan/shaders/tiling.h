// The tile sizes of the attention shader, which the host also needs. This file is both C++ and
// GLSL.
#ifdef __cplusplus
#pragma once

namespace attnd::vulkan {

using uint = unsigned int;
#endif

// The number of keys in one iteration of the attention loop. V's dimensions are processed in chunks
// of the same size.
const uint kKeyBlockSize = 64;
// The row stride of a score tile in shared memory. The padding avoids bank conflicts between rows.
const uint kScoreStride = 72;
// The number of threads that compute one row's softmax together.
const uint kThreadsPerRow = 8;

#ifdef __cplusplus
}  // namespace attnd::vulkan
#endif
