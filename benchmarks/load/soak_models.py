"""The soak test's models.

K and V are a deterministic function of the token IDs. Any client process can therefore compute the
expected output, even for a prefix that another process put in the prefix cache.
"""

import dataclasses
import functools
import random

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import attnd

FloatArray = NDArray[np.float32]
KV_TABLE_ROWS = 1021


@dataclasses.dataclass(frozen=True)
class SoakModel:
    name: str
    kv_type: str
    tolerance: float  # The error bound for `kv_type` in docs/reference/cache-types.md.
    layers: tuple[attnd.Layer, ...]

    def compute_kv(self, layer_index: int, token_ids: list[int]) -> tuple[FloatArray, FloatArray]:
        """Returns K and V. As in a real model, each token's row depends on all earlier tokens."""
        prefix_hash, prefix_hashes = layer_index, []
        for token_id in token_ids:
            prefix_hash = (prefix_hash * 48271 + token_id + 1) % 2147483647
            prefix_hashes.append(prefix_hash)
        rows = np.array(prefix_hashes, np.int64) % KV_TABLE_ROWS
        k, v = _get_kv_table(self.layers[layer_index])[:, rows]
        return k, v


def generate_gaussian(rng: np.random.Generator, *shape: int) -> FloatArray:
    """Returns values rounded to bf16, so that every `kv_type` in MODELS stores them exactly."""
    values = rng.standard_normal(shape, np.float32)
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


@functools.cache
def _get_kv_table(layer: attnd.Layer) -> FloatArray:
    rng = np.random.default_rng(0)
    return generate_gaussian(rng, 2, KV_TABLE_ROWS, layer.kv_heads, layer.qk_dim)


# These models have four page sizes. The client splits long steps of "wide" into request chunks.
MODELS = (
    SoakModel("mixed", "f32", 2e-5, (attnd.Layer(4, 2, 32), attnd.Layer(4, 1, 32, window=50))),
    SoakModel("windowed", "bf16", 6e-3, (attnd.Layer(8, 1, 64, window=100),) * 3),
    SoakModel("wide", "f32", 2e-5, (attnd.Layer(16, 2, 128),)),
)
# Every client starts some sequences with these prompts, which produces prefix cache hits.
PROMPTS = [random.Random(size).choices(range(1000), k=size) for size in (70, 128, 200, 260, 333)]
