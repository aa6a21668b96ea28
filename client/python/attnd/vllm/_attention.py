"""The attention backend: one plan for each forward pass, and one call for each layer."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

import attnd
from attnd.vllm._unsupported import refuse_features


class AttndBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for every out-of-tree backend.

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return AttndAttention

    @staticmethod
    def get_builder_cls() -> type[PlanBuilder]:
        return PlanBuilder

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True


class PlanBuilder(AttentionMetadataBuilder):
    """Plans a forward pass for one layer group. vLLM passes the plan to each of those layers."""

    # The worker sets these after it has reserved the pool.
    pool: attnd.BlockPool
    group_index: int

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)  # The base class's constructor is abstract.

    def build(
        self, common_prefix_len: int, batch: Any, fast_build: bool = False
    ) -> attnd.BatchPlan:
        # vLLM's tables are wide enough for the model's longest context.
        block_count = -(-batch.max_seq_len // self.kv_cache_spec.block_size)
        return self.pool.plan_batch(
            batch.block_table_tensor.numpy()[:, :block_count],
            batch.seq_lens.numpy(),
            np.diff(batch.query_start_loc_cpu.numpy()),
            group=self.group_index,
        )


class AttndAttention(AttentionImpl):
    layer_index: int  # The index in attnd's model, which the worker sets.

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
        **options: Any,
    ) -> None:
        refuse_features(
            {f"the attention option {name}": value is not None for name, value in options.items()}
        )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.kv_cache_dtype = kv_cache_dtype
        self.alibi_slopes = alibi_slopes
        self.softcap = logits_soft_cap or None  # vLLM also uses 0 for no softcap.
        self.sinks = sinks  # A parameter, whose values are loaded later.
        self.stores_kv = kv_sharing_target_layer_name is None

    def describe_layer(self, module: Any) -> attnd.Layer:
        """Returns the definition of `module`, except for `kv_from_layer`."""
        return attnd.Layer(
            q_heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            qk_dim=self.head_size,
            v_dim=module.head_size_v,
            scale=self.scale,
            window=module.sliding_window,
            softcap=self.softcap,
            alibi_slopes=() if self.alibi_slopes is None else self.alibi_slopes,
            sinks=() if self.sinks is None else self.sinks.tolist(),
        )

    def forward(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        plan: attnd.BatchPlan,
        output: torch.Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> torch.Tensor:
        if not self.stores_kv:
            key = value = None
        plan.run_layer(self.layer_index, query, key, value, out=output)
        return output
