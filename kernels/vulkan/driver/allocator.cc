// Compiles the implementation of the header-only Vulkan Memory Allocator library.
#define VMA_IMPLEMENTATION
#include <vk_mem_alloc.h>
