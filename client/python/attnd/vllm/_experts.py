"""Mixture-of-experts layers in PyTorch. vLLM leaves them to an out-of-tree platform."""

from typing import Any

import torch
from torch.nn import functional
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.platforms.cpu import CpuPlatform

from attnd.vllm._unsupported import refuse_features


def select_cpu_router() -> None:
    """Makes vLLM select experts as on its built-in CPU platform, which does so in PyTorch."""
    router_factory.current_platform = CpuPlatform()


def _apply_swiglu(projections: torch.Tensor) -> torch.Tensor:
    gate, up = projections.chunk(2, dim=-1)
    return functional.silu(gate) * up


class TorchExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        """Returns False, so that vLLM selects the experts before it calls `apply`."""
        return False

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        activation = layer.activation.value
        swiglu_options = (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
        refuse_features(
            {
                f"experts with the activation {activation}": (
                    activation not in ("silu", "swigluoai")
                ),
                "experts with SwiGLU options": any(value is not None for value in swiglu_options),
                "routing weights on the experts' input": layer.apply_router_weight_on_input,
                # vLLM's CPU router would ignore the bias.
                "softmax routing with a score bias": layer.e_score_correction_bias is not None
                and layer.scoring_func == "softmax"
                and not layer.use_grouped_topk,
            }
        )
        self._activate = _apply_swiglu if activation == "silu" else SwigluOAIAndMul().forward_native

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        **_shared_expert_arguments: Any,
    ) -> torch.Tensor:
        """Returns the weighted sum of each token's experts. vLLM adds the shared experts.

        Args:
            layer: The module with the experts' weights.
            x: `[tokens, hidden]`.
            topk_weights, topk_ids: `[tokens, experts_per_token]`.
        """
        expert_ids = topk_ids.flatten()
        order = expert_ids.argsort(stable=True)
        token_counts = expert_ids.bincount().tolist()
        rows_by_expert = (order // topk_ids.shape[1]).split(token_counts)
        weights_by_expert = topk_weights.flatten()[order, None].float().split(token_counts)
        has_bias = self.moe.has_bias
        output = torch.zeros_like(x, dtype=torch.float32)
        for expert, rows in enumerate(rows_by_expert):
            if token_counts[expert] == 0:
                continue
            up_bias = layer.w13_bias[expert] if has_bias else None
            down_bias = layer.w2_bias[expert] if has_bias else None
            hidden = self._activate(functional.linear(x[rows], layer.w13_weight[expert], up_bias))
            result = functional.linear(hidden, layer.w2_weight[expert], down_bias)
            output.index_add_(0, rows, result * weights_by_expert[expert])
        return output.to(x.dtype)


UnquantizedFusedMoEMethod.register_oot(TorchExperts)
