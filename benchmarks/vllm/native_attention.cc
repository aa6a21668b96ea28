// Registers vLLM's CPU attention kernel under the names that its Python code calls.
// build_baseline.py compiles this file against vLLM's source distribution.

#include <torch/library.h>

#include "cpu/cpu_attn.cpp"
#include "cpu/utils.cpp"

TORCH_LIBRARY_FRAGMENT(_C, library) {
  library.def("get_scheduler_metadata", &get_scheduler_metadata);
  library.def("cpu_attn_reshape_and_cache", &cpu_attn_reshape_and_cache);
  library.def("cpu_attention_with_kv_cache", &cpu_attention_with_kv_cache);
}
