"""llama.cpp's attention, `ggml_flash_attn_ext`, on contiguous K and V.

Unlike attnd's step, it does not append to a cache.
"""

import ctypes
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from baselines.problem import AttentionProblem, Variant

# Values of ggml.h's `enum ggml_type`.
_TYPE_IDS = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8}
# The ggml type for each of attnd's cache types. bf16 maps to f16, which is ggml's fastest type.
_CACHE_TYPES = {"f32": "f32", "f16": "f16", "bf16": "f16", "int8": "q8_0", "int4": "q4_0"}
_KEY_PADDING = 256  # llama.cpp pads its cache to a multiple of this many tokens.


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _ComputePlan(ctypes.Structure):
    """ggml_cplan. Only its first two fields are used here."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("other_fields", c_int64 * 5))


# The return type and argument types of each function, without its `ggml_` prefix.
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "version": (c_char_p, []),
    "init": (c_void_p, [_InitParams]),
    "free": (None, [c_void_p]),
    "new_tensor_4d": (c_void_p, [c_void_p, c_int, *[c_int64] * 4]),
    "get_data": (c_void_p, [c_void_p]),
    "quantize_chunk": (c_size_t, [c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p]),
    "flash_attn_ext": (c_void_p, [*[c_void_p] * 5, *[c_float] * 3]),
    "new_graph": (c_void_p, [c_void_p]),
    "build_forward_expand": (None, [c_void_p, c_void_p]),
    "graph_plan": (_ComputePlan, [c_void_p, c_int, c_void_p]),
    "graph_compute": (c_int, [c_void_p, ctypes.POINTER(_ComputePlan)]),
}


class GgmlLibrary:
    """ggml's CPU backend, loaded with ctypes."""

    def __init__(self, library_directory: Path) -> None:
        self._library = ctypes.CDLL(str(library_directory / "libggml-cpu.so"))
        for name, (return_type, argument_types) in _SIGNATURES.items():
            function = getattr(self._library, f"ggml_{name}")
            function.restype, function.argtypes = return_type, argument_types
        self._library.ggml_cpu_init()
        instruction_sets = ("avx512", "avx2", "sse3", "neon")
        best_set = next(
            (isa for isa in instruction_sets if getattr(self._library, f"ggml_cpu_has_{isa}")()), ""
        )
        self.version = f"{self._library.ggml_version().decode()}, built for {best_set or 'any CPU'}"

    def _create_tensor(self, context: int, values: torch.Tensor, type_name: str) -> Any:
        """Returns a ggml tensor that holds the 4-D `values`, converted to `type_name`."""
        type_id, values = _TYPE_IDS[type_name], values.float().contiguous()
        tensor = self._library.ggml_new_tensor_4d(context, type_id, *reversed(values.shape))
        data, dim = self._library.ggml_get_data(tensor), values.shape[-1]
        row_count = values.numel() // dim
        self._library.ggml_quantize_chunk(type_id, values.data_ptr(), data, 0, row_count, dim, None)
        return tensor

    def generate_variants(self, problem: AttentionProblem) -> Iterator[Variant]:
        shape, library = problem.shape, self._library
        if (type_name := _CACHE_TYPES.get(shape.type)) is None:
            return
        q, k, v, visible = problem.make_dense_batch()
        padding = -visible.shape[1] % _KEY_PADDING
        k, v = (torch.nn.functional.pad(tensor, (0, 0, 0, padding)) for tensor in (k, v))
        mask = torch.nn.functional.pad(visible, (0, padding)).float().log()[None, None]
        group_size = shape.q_heads // shape.kv_heads
        context_bytes = (
            4 * (k.numel() + v.numel() + 4 * q.numel() + (1 + group_size) * mask.numel()) + 2**24
        )
        context = library.ggml_init(_InitParams(context_bytes, None, False))
        kv_tensors = [self._create_tensor(context, tensor, type_name) for tensor in (k, v)]

        def make_variant(name: str, queries: torch.Tensor, bias: torch.Tensor) -> Variant:
            inputs = [self._create_tensor(context, queries, "f32"), *kv_tensors]
            inputs.append(self._create_tensor(context, bias, "f16"))
            out = library.ggml_flash_attn_ext(context, *inputs, problem.scale, 0, 0)
            graph = library.ggml_new_graph(context)
            library.ggml_build_forward_expand(graph, out)
            plan = library.ggml_graph_plan(graph, shape.threads, None)
            work_buffer = torch.empty(plan.work_size, dtype=torch.uint8)

            def run_step() -> object:
                plan.work_data = work_buffer.data_ptr()
                return library.ggml_graph_compute(graph, plan)

            def get_output(_: object) -> torch.Tensor:
                element_count = queries.shape[:3].numel() * shape.v_dim
                data = (c_float * element_count).from_address(library.ggml_get_data(out))
                sizes = (len(queries), queries.shape[2], queries.shape[1], -1)
                head_major = torch.frombuffer(data, dtype=torch.float32).view(sizes).transpose(1, 2)
                return head_major.reshape(*q.shape[:3], -1).transpose(1, 2)

            return Variant(f"{type_name}, {name}", run_step, get_output)

        try:
            yield make_variant("by head", q, mask)
            if q.shape[2] < 64:
                # Fold each GQA group's query heads into the token axis, to read K and V once.
                folded_q = q.view(len(q), shape.kv_heads, -1, shape.dim)
                yield make_variant("heads as rows", folded_q, mask.repeat(1, 1, group_size, 1))
        finally:
            library.ggml_free(context)
