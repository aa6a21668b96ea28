"""Reference attention in f64. It uses only NumPy, so it shares no code with the C++ reference."""

import numpy as np


def compute_causal_attention(q, k, v, window=None):
    """Returns the output, [q_len, q_heads, v_dim], and the log-sum-exp, [q_len, q_heads].

    Inputs are [tokens, heads, dim]. `k` and `v` cover the whole sequence, and `q` covers its last
    positions. Scores must be small, since their maximum is not subtracted before `exp`.
    """
    q, k, v = (np.asarray(x, dtype=np.float64).swapaxes(0, 1) for x in (q, k, v))
    k, v = (np.repeat(x, len(q) // len(k), axis=0) for x in (k, v))
    q_len, kv_len = q.shape[1], k.shape[1]
    distance = np.arange(kv_len - q_len, kv_len)[:, None] - np.arange(kv_len)
    is_visible = (distance >= 0) & (distance < (window or kv_len))
    weights = np.exp(q @ k.swapaxes(1, 2) / q.shape[2] ** 0.5) * is_visible
    weight_sum = weights.sum(-1)
    return (weights @ v / weight_sum[..., None]).swapaxes(0, 1), np.log(weight_sum).T


def compute_decode_attention(q, k, v):
    """Returns the output of the last query alone, [1, q_heads, v_dim].

    Unlike `compute_causal_attention`, it does not repeat K and V for each query head, so it suits
    long contexts.
    """
    group_size = q.shape[1] // k.shape[1]
    grouped_q = q[-1].astype(np.float64).reshape(-1, group_size, q.shape[2])
    scores = grouped_q @ k.transpose(1, 2, 0) / np.sqrt(q.shape[2])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    out = weights / weights.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)
    return out.reshape(1, q.shape[1], -1)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
