"""OpenVINO's paged attention. Like attnd's benchmark, it appends K and V to shuffled blocks."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import openvino as ov
import torch
from openvino import opset13 as ops
from openvino.op import _PagedAttentionExtension

from baselines.openvino_runtime import (
    ELEMENT_TYPES,
    compile_model,
    copy_to_openvino,
    get_output_tensor,
    make_step,
)
from baselines.problem import AttentionProblem, Variant

_BLOCK_SIZE = 32
_WINDOW_QUERY_TILE_SIZE = 128
_CACHE_TYPES = {"int8": "u8", "int4": "u4"}
_TABLE_INPUT_NAMES = ("past_lens", "subsequence_begins", "block_indices", "block_indices_begins")


def _build_model(problem: AttentionProblem) -> Any:
    shape, element_type = problem.shape, ELEMENT_TYPES[problem.dtype]
    widths = (shape.q_heads * shape.dim, shape.kv_heads * shape.dim, shape.kv_heads * shape.v_dim)
    inputs = [
        *(
            ops.parameter([-1, n], element_type, name)
            for name, n in zip("qkv", widths, strict=True)
        ),
        *(ops.parameter([-1] * 4, ov.Type.dynamic, f"{name}_cache.0") for name in ("key", "value")),
        *(ops.parameter([-1], ov.Type.i32, name) for name in _TABLE_INPUT_NAMES),
    ]
    max_context_len = ops.parameter([], ov.Type.i32, "max_context_len")
    zero, empty_i32, empty_f32 = np.int32(0), np.zeros(0, np.int32), np.zeros(0, np.float32)
    settings = [np.float32(problem.scale), np.int32(shape.window), empty_f32]
    # Score output, cache rotation, sparsity, sinks, eviction, token types and trees are disabled.
    disabled_inputs = (
        [empty_i32] * 3 + [empty_f32] * 2 + [zero] * 2 + [empty_f32.reshape(0, 0, 0, 0), zero]
    )
    disabled_inputs += [empty_i32] * 4 + [np.zeros(0, np.uint8), empty_i32]
    nodes = [
        *inputs,
        *map(ops.constant, settings),
        max_context_len,
        *map(ops.constant, disabled_inputs),
    ]
    attention = _PagedAttentionExtension([node.output(0) for node in nodes])
    for tensor_name, dim in (("k", shape.dim), ("v", shape.v_dim)):
        attention.get_rt_info()[f"num_{tensor_name}_heads"] = shape.kv_heads
        attention.get_rt_info()[f"{tensor_name}_head_size"] = dim
    return ov.Model([attention.output(0)], [*inputs, max_context_len])


def _count_blocks(token_count: int) -> int:
    return -(-token_count // _BLOCK_SIZE)


def _make_block_table(problem: AttentionProblem) -> Any:
    """Returns the [sequence_count, blocks per sequence] table of block IDs, in random order.

    The IDs are consecutive from 0. All sequences share the full blocks of the common prefix.
    """
    block_count = _count_blocks(problem.kv_len)
    table = np.arange(problem.sequence_count * block_count).reshape(-1, block_count)
    prefix_block_count = problem.prefix_len // _BLOCK_SIZE
    table[:, :prefix_block_count] = table[0, :prefix_block_count]
    unique_ids, compact_ids = np.unique(table, return_inverse=True)
    return np.random.default_rng(0).permutation(len(unique_ids))[compact_ids].reshape(table.shape)


def _bind_inputs(
    compiled: Any, request: Any, qkv: list[torch.Tensor], tables: list[Any], max_context_len: int
) -> None:
    """Binds every input except the two caches. `tables` is parallel to _TABLE_INPUT_NAMES."""
    tensors = [copy_to_openvino(tensor.flatten(-2).flatten(0, -2)) for tensor in qkv]
    tensors += [ov.Tensor(np.array(values, np.int32)) for values in (*tables, max_context_len)]
    for port, tensor in zip(compiled.inputs[:3] + compiled.inputs[5:], tensors, strict=True):
        request.set_tensor(port, tensor)


def _fill_cache(compiled: Any, request: Any, problem: AttentionProblem, block_table: Any) -> None:
    """Allocates the key and value caches, and stores the tokens that precede the step."""
    for port in compiled.inputs[3:5]:
        block_shape = [size.get_length() for size in list(port.partial_shape)[1:]]
        cache = ov.Tensor(port.element_type, [int(block_table.max()) + 1, *block_shape])
        cache.data[...] = 0
        request.set_tensor(port, cache)

    past_len = problem.kv_len - problem.query_len
    for sequence_index in range(problem.sequence_count):
        first_block = problem.prefix_len // _BLOCK_SIZE if sequence_index else 0
        slots = problem.get_slots(sequence_index)[first_block * _BLOCK_SIZE : past_len]
        if not (block_count := _count_blocks(len(slots))):
            continue
        # Each block is passed as a separate sequence, to keep this prefill cheap.
        tables = [
            np.zeros(block_count),
            np.minimum(np.arange(block_count + 1) * _BLOCK_SIZE, len(slots)),
            block_table[sequence_index, first_block:][:block_count],
            np.arange(block_count + 1),
        ]
        q = torch.zeros(len(slots), problem.shape.q_heads, problem.shape.dim, dtype=problem.dtype)
        qkv = [q, problem.k[slots], problem.v[slots]]
        _bind_inputs(compiled, request, qkv, tables, _BLOCK_SIZE)
        request.infer(share_outputs=True)


def _bind_step(compiled: Any, request: Any, problem: AttentionProblem, block_table: Any) -> None:
    """Binds the inputs of the timed step.

    OpenVINO also computes the keys outside a sliding window. So each query tile is passed as a
    separate sequence that has only the blocks in its window.
    """
    window = problem.shape.window
    past_len = problem.kv_len - problem.query_len
    tile_size = _WINDOW_QUERY_TILE_SIZE if window else problem.query_len
    tile_starts = range(past_len, problem.kv_len, tile_size)
    past_lens, query_lens, tile_blocks = [], [], []
    for block_ids, tile_start in itertools.product(block_table, tile_starts):
        tile_end = min(problem.kv_len, tile_start + tile_size)
        first_block = max(0, tile_start + 1 - window) // _BLOCK_SIZE if window else 0
        past_lens.append(tile_start - first_block * _BLOCK_SIZE)
        query_lens.append(tile_end - tile_start)
        tile_blocks.append(block_ids[first_block : _count_blocks(tile_end)])
    tables = [
        np.array(past_lens),
        np.cumsum([0, *query_lens]),
        np.concatenate(tile_blocks),
        np.cumsum([0, *map(len, tile_blocks)]),
    ]
    slots = torch.cat([problem.get_slots(i)[past_len:] for i in range(problem.sequence_count)])
    qkv = [problem.q, problem.k[slots], problem.v[slots]]
    _bind_inputs(compiled, request, qkv, tables, int(np.add(past_lens, query_lens).max()))


def _make_variant(problem: AttentionProblem, name: str, settings: dict[str, str]) -> Variant:
    compiled = compile_model(_build_model(problem), problem, settings)
    request = compiled.create_infer_request()
    block_table = _make_block_table(problem)
    _fill_cache(compiled, request, problem, block_table)
    _bind_step(compiled, request, problem, block_table)
    return Variant(
        f"paged {name}", make_step(request), lambda _: get_output_tensor(request, problem)
    )


def generate_variants(problem: AttentionProblem) -> Iterator[Variant]:
    kv_type = problem.shape.type
    if kv_type == "fp8":
        return
    # With f32 arithmetic, OpenVINO cannot read a bf16 cache, so use f16 instead.
    is_bf16_with_f32_math = kv_type == "bf16" and problem.dtype == torch.float32
    precision = "f16" if is_bf16_with_f32_math else _CACHE_TYPES.get(kv_type, kv_type)
    settings = {"KEY_CACHE_PRECISION": precision, "VALUE_CACHE_PRECISION": precision}
    if kv_type not in _CACHE_TYPES:
        yield _make_variant(problem, precision, settings)
        return
    for mode in ("BY_TOKEN", "BY_CHANNEL"):
        name = f"{precision}, keys {mode.lower().replace('_', ' ')}"
        yield _make_variant(problem, name, settings | {"KEY_CACHE_QUANT_MODE": mode})
