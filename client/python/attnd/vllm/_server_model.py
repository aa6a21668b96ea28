"""Creates attnd's model from the attention layers of a loaded vLLM model."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

import attnd
from attnd._arguments import get_type_name
from attnd.vllm._attention import AttndBackend
from attnd.vllm._latent import compute_latent_attention
from attnd.vllm._settings import get_kv_type
from attnd.vllm._unsupported import refuse_features


def bind_attention_modules(vllm_config: Any) -> dict[str, Any]:
    """Assigns each attention module its layer index, and returns the modules by name."""
    modules: dict[str, Any] = get_layers_from_vllm_config(vllm_config, AttentionLayerBase)
    for layer_index, (name, module) in enumerate(modules.items()):
        # A subclass computes something else, or accesses the cache tensor itself.
        is_supported = (
            type(module) in (Attention, MLAAttention)
            and issubclass(module.get_attn_backend(), AttndBackend)
            and not getattr(module, "kv_cache_update_bypass", False)
        )
        refuse_features({f"the layer {name} ({type(module).__name__})": not is_supported})
        module.impl.layer_index = layer_index
        if type(module) is MLAAttention:
            module.forward = functools.partial(compute_latent_attention, module)
    return modules


def create_server_model(
    client: attnd.Client, model_config: Any, modules: Mapping[str, Any]
) -> attnd.Model:
    layers = []
    for module in modules.values():
        layer = module.impl.describe_layer(module)
        if (source_name := module.kv_sharing_target_layer_name) is not None:
            layer = dataclasses.replace(layer, kv_from_layer=modules[source_name].impl.layer_index)
        layers.append(layer)
    kv_type = get_type_name(get_kv_type() or model_config.dtype)
    # Equal definitions can share a name, because each pool belongs to one worker.
    definition_hash = hashlib.sha256(repr((layers, kv_type)).encode()).hexdigest()[:12]
    name = f"vllm-{model_config.hf_text_config.model_type}-{definition_hash}"
    return client.create_model(name, layers, kv_type)
