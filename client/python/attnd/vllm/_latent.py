"""Multi-head latent attention (MLA). The pool stores only the latent and the rotary key."""

from __future__ import annotations

from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionImplBase

import attnd
from attnd.vllm._attention import AttndBackend
from attnd.vllm._unsupported import refuse_features


class LatentBackend(AttndBackend):
    @staticmethod
    def get_impl_cls() -> type[Any]:
        return LatentAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True


class LatentAttention(AttentionImplBase):
    layer_index: int  # The index in attnd's model, which the worker sets.

    def __init__(self, **options: Any) -> None:
        refuse_features(
            {
                f"latent attention with {name}": options.get(name) is not None
                for name in ("sinks", "sliding_window", "kv_sharing_target_layer_name")
            }
        )

    def describe_layer(self, module: Any) -> attnd.Layer:
        return attnd.Layer(
            q_heads=module.num_heads,
            kv_heads=1,
            qk_dim=module.head_size,
            v_dim=module.kv_lora_rank,
            scale=module.scale,
            v_from_k=True,
        )


def compute_latent_attention(
    module: Any,
    query: torch.Tensor,
    latent: torch.Tensor,
    k_rope: torch.Tensor,
    output_shape: tuple[int, int],
    q_dcp_replicated: None = None,
) -> torch.Tensor:
    """Replaces `MLAAttention.forward`, whose prefill expands K and V from a local cache.

    Each head's K projection is applied to its query instead, and its V projection to its output.

    Args:
        module: The `MLAAttention` layer.
        query: `[tokens, heads, qk_nope_head_dim + qk_rope_head_dim]`.
        latent: `[tokens, kv_lora_rank]`.
        k_rope: `[tokens, 1, qk_rope_head_dim]`.
        output_shape: `(tokens, heads * v_head_dim)`.
        q_dcp_replicated: Only context parallelism sets this.
    """
    plan = get_forward_context().attn_metadata[module.layer_name]
    q_nope, q_rope = query.split([module.qk_nope_head_dim, module.qk_rope_head_dim], dim=-1)
    q_latent = torch.bmm(q_nope.transpose(0, 1), module.W_UK_T).transpose(0, 1)
    output = plan.run_layer(
        module.impl.layer_index, q_latent, latent[:, None], q_rope=q_rope, k_rope=k_rope
    )
    return torch.bmm(output.transpose(0, 1), module.W_UV).transpose(0, 1).reshape(output_shape)
