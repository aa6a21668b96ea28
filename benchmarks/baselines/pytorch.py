"""PyTorch's SDPA on contiguous K and V. Unlike attnd's step, it does not append to a cache."""

from collections.abc import Iterator
from typing import Any

import torch
from timing import FLOAT_TYPES
from torch.nn.functional import scaled_dot_product_attention as sdpa

from baselines.problem import AttentionProblem, Variant

VERSION = torch.__version__
_QUERY_TILE_SIZE = 256


def generate_variants(problem: AttentionProblem) -> Iterator[Variant]:
    shape = problem.shape
    if shape.type not in FLOAT_TYPES:
        return
    q, k, v, visible = problem.make_dense_batch()
    if shape.latent:
        # The fused kernel requires equal head sizes. It is faster even with the extra channels.
        v = k
    query_count, key_count = visible.shape

    def convert_to_token_major(out: Any) -> torch.Tensor:
        result: torch.Tensor = out.reshape(*q.shape[:3], -1).transpose(1, 2)
        return result

    if query_count == key_count and not shape.window and not problem.prefix_len:
        yield Variant(
            "causal", lambda: sdpa(q, k, v, is_causal=True, enable_gqa=True), convert_to_token_major
        )
    elif query_count <= _QUERY_TILE_SIZE:
        # Fold each GQA group's query heads into the token axis, so that K and V are read once.
        folded_q = q.view(len(q), shape.kv_heads, -1, shape.dim)
        group_size = shape.q_heads // shape.kv_heads
        mask = None if visible.all() else visible.repeat(group_size, 1).to(q.dtype).log()
        yield Variant("heads as rows", lambda: sdpa(folded_q, k, v, mask), convert_to_token_major)
    if query_count == 1:
        return
    # SDPA also computes masked pairs, so pass each query tile only the keys that it attends to.
    tiles = []
    for first_query in range(0, query_count, _QUERY_TILE_SIZE):
        query_slice = slice(first_query, first_query + _QUERY_TILE_SIZE)
        visible_keys = visible[query_slice].any(0).nonzero()
        key_slice = slice(int(visible_keys[0]), int(visible_keys[-1]) + 1)
        bias = visible[query_slice, key_slice].to(q.dtype).log()
        tiles.append((q[:, :, query_slice], k[:, :, key_slice], v[:, :, key_slice], bias))

    def concatenate_tiles(tile_outputs: Any) -> torch.Tensor:
        return convert_to_token_major(torch.cat(tile_outputs, dim=2))

    yield Variant(
        "tiles", lambda: [sdpa(*tile, enable_gqa=True) for tile in tiles], concatenate_tiles
    )
