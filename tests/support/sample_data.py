"""Input tensors and a one-token sequence that several test modules use."""

import numpy as np

import attnd

TINY_LAYER = attnd.Layer(q_heads=1, kv_heads=1, qk_dim=4)
# One token's Q, K or V for TINY_LAYER.
ONES = np.ones((1, 1, 4), np.float32)


def create_sequence_of_sevens(client):
    """Returns model "m" and a sequence with one token whose V is 7, so that any query returns 7."""
    model = client.create_model("m", [TINY_LAYER], "f32")
    sequence = model.open_sequence()
    model.append(0, sequence, ONES, 7 * ONES)
    return model, sequence


def generate_qkv(layer, token_count, seed=0):
    """Returns standard normal Q, K and V for `layer`, each [token_count, heads, dim] in f32."""
    rng = np.random.default_rng(seed)
    shapes = [
        (layer.q_heads, layer.qk_dim),
        (layer.kv_heads, layer.qk_dim),
        (layer.kv_heads, layer.v_dim or layer.qk_dim),
    ]
    return [rng.standard_normal((token_count, *shape), np.float32) for shape in shapes]
