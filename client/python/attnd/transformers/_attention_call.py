"""Validates the arguments that transformers passes to an attention implementation."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from attnd import Layer
from attnd.transformers._mask import MaskSpec
from attnd.transformers._unsupported import UnsupportedFeatureError

# The keyword arguments that make_attention_call reads, that the mask already expresses, or that do
# not affect the result. Any other argument must be unset.
_SUPPORTED_OPTIONS = frozenset(
    {
        "cache_position",
        "is_causal",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "s_aux",
        "scaling",
        "sliding_window",
        "softcap",
        "token_type_ids",
        "use_cache",
    }
)
# How error messages describe the common unsupported arguments.
_UNSUPPORTED_OPTION_DESCRIPTIONS = {
    "dropout": "attention dropout (call model.eval())",
    "output_attentions": "output_attentions",
}


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """One layer's attention inputs for the new columns, as [batch, heads, tokens, dim].

    For a latent layer, `k` is the latent and `v` is K's rotary part. `q` has fewer tokens than `k`
    if the mask has a `query_count`.
    """

    layer: Layer
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: MaskSpec


def check_options(module: torch.nn.Module, options: dict[str, Any]) -> None:
    """Raises `UnsupportedFeatureError` if attnd would have to ignore a keyword argument."""
    for name, value in options.items():
        is_unset = value is None or (isinstance(value, int | float) and not value)
        if not is_unset and name not in _SUPPORTED_OPTIONS:
            raise UnsupportedFeatureError(
                _UNSUPPORTED_OPTION_DESCRIPTIONS.get(name, f"the attention argument {name!r}")
            )
    if options.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise UnsupportedFeatureError("attention that is not causal")


def make_attention_call(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: MaskSpec,
    options: dict[str, Any],
    is_latent: bool,
) -> AttentionCall:
    """Derives the layer's definition from the tensors' shapes, the mask and the options."""
    if q.shape[2] != min(k.shape[2], mask.query_count or k.shape[2]):
        raise UnsupportedFeatureError("keys that do not correspond to the new tokens")
    layer = Layer(
        q_heads=q.shape[1],
        kv_heads=k.shape[1],
        qk_dim=q.shape[3],
        v_dim=k.shape[3] if is_latent else v.shape[3],
        scale=options.get("scaling"),
        window=mask.window,
        chunk=mask.chunk,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        v_from_k=is_latent,
    )
    return AttentionCall(layer, q, k, v, mask)
