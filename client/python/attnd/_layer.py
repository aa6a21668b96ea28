"""The definition of one attention layer."""

from __future__ import annotations

import dataclasses
from typing import Any

from attnd import _arguments, _native


@dataclasses.dataclass(frozen=True)
class Layer:
    """One causal attention layer. Each score is scaled, soft-capped and biased, in that order.

    `Client.create_model` checks the values.

    Attributes:
        q_heads: The number of query heads.
        kv_heads: The number of key and value heads. It must divide `q_heads`.
        qk_dim: The head size of Q and K.
        v_dim: The head size of V and of the output. Default: `qk_dim`.
        scale: The factor that multiplies each score. Default: `qk_dim ** -0.5`.
        window: The sliding window: how many keys a query attends to, including the key at its own
            position. Default: no limit.
        chunk: The chunk size of chunked attention, in which a query attends only to keys in its
            own chunk of positions.
        softcap: If set, each score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: A slope for each query head, which adds `-slope * distance` to each score.
            It may be a list, an array or a tensor, and is stored as a tuple.
        sinks: An attention sink for each query head: a logit that is added only to the softmax's
            denominator. It is stored as a tuple too.
        v_from_k: Latent attention (MLA): V is the first `v_dim` values of K.
        kv_from_layer: The index of an earlier layer whose KV cache this layer reads. This layer
            then stores nothing.
        k_type: The cache type of K, as a name or a dtype. Default: the model's `kv_type`.
        v_type: The cache type of V. Default: the model's `kv_type`, or K's type with `v_from_k`.
        sinks_per_step: Whether each step passes the sinks, as `sinks=`.
    """

    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int | None = None
    scale: float | None = None
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    alibi_slopes: Any = ()
    sinks: Any = ()
    v_from_k: bool = False
    kv_from_layer: int | None = None
    k_type: Any = None
    v_type: Any = None
    sinks_per_step: bool = False

    def __post_init__(self) -> None:
        for name in ("alibi_slopes", "sinks"):
            values = _arguments.to_float_list(name, getattr(self, name))
            object.__setattr__(self, name, tuple(values))
        for name in ("k_type", "v_type"):
            if (dtype := getattr(self, name)) is not None:
                object.__setattr__(self, name, _arguments.get_type_name(dtype))


def to_native_layer(layer: Layer) -> _native.Layer:
    native = _native.Layer()
    for name, value in dataclasses.asdict(layer).items():
        setattr(native, name, value)
    return native


def from_native_layer(native: _native.Layer) -> Layer:
    return Layer(**_arguments.read_fields(native, Layer))


def alibi_slopes(q_heads: int) -> list[float]:
    """Returns the slopes of the ALiBi paper for `q_heads` heads, for `Layer.alibi_slopes`."""
    return _native.alibi_slopes(q_heads)
