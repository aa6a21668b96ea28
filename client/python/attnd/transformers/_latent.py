"""Multi-head latent attention (MLA) with weight absorption, as DeepSeek serves it.

Each head's K and V are linear up-projections of one latent vector. K's projection can therefore be
applied to Q before attention, and V's to the output after it. The server then stores only the
latent, once for all heads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from attnd.transformers._unsupported import UnsupportedFeatureError


class KvExpansionBypass:
    """Replaces a module's `expand_kv`, so that attention receives the latent and the rotary key.

    While `is_enabled()` is false, it calls the original method.
    """

    def __init__(self, module: Any, is_enabled: Callable[[], bool]) -> None:
        self._module = module
        self._is_enabled = is_enabled

    def __call__(self, latent: torch.Tensor, rotary: torch.Tensor) -> Any:
        if self._is_enabled():
            return latent, rotary
        return type(self._module).expand_kv(self._module, latent, rotary)


def bypass_kv_expansion(model: torch.nn.Module, is_enabled: Callable[[], bool]) -> None:
    """Installs a `KvExpansionBypass` in each MLA module of `model`."""
    for module in model.modules():
        if hasattr(type(module), "expand_kv"):
            _check_kv_expansion(module)
            vars(module)["expand_kv"] = KvExpansionBypass(module, is_enabled)


def restore_kv_expansion(model: torch.nn.Module) -> None:
    for module in model.modules():
        if has_kv_expansion_bypass(module):
            del vars(module)["expand_kv"]


def has_kv_expansion_bypass(module: torch.nn.Module) -> bool:
    return isinstance(vars(module).get("expand_kv"), KvExpansionBypass)


def get_up_projections(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the weights that map the latent to K and to V, each [heads, dim, latent]."""
    projection = module.kv_b_proj
    if type(projection) is not torch.nn.Linear or projection.bias is not None:
        raise UnsupportedFeatureError(
            "a latent projection that is not a torch.nn.Linear without bias; merge its adapter"
        )
    weights = projection.weight.view(
        -1, module.qk_nope_head_dim + module.v_head_dim, projection.in_features
    )
    return weights[:, : module.qk_nope_head_dim], weights[:, module.qk_nope_head_dim :]


@torch.no_grad()
def _check_kv_expansion(module: Any) -> None:
    """Checks that `expand_kv` only applies the up-projections, by expanding an identity matrix."""
    try:
        k_weights, v_weights = get_up_projections(module)
        head_count, _, latent_dim = k_weights.shape
        rope_dim = module.qk_rope_head_dim
        identity = torch.eye(latent_dim).to(k_weights)[None, None]
        k, v = type(module).expand_kv(
            module, identity, identity.new_ones(1, 1, latent_dim, rope_dim)
        )
        expected_k = torch.cat([k_weights.mT, k.new_ones(head_count, latent_dim, rope_dim)], 2)
        is_k_correct = torch.allclose(k[0], expected_k, rtol=1e-2)
        if is_k_correct and torch.allclose(v[0], v_weights.mT, rtol=1e-2):
            return
    except (AttributeError, RuntimeError, TypeError):
        pass
    raise UnsupportedFeatureError("latent attention of a form other than DeepSeek's")
