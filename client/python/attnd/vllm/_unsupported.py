"""Refuses, by name, the models and options that the plugin cannot serve."""

from collections.abc import Mapping
from typing import Any


def refuse_features(is_used_by_feature: Mapping[str, object]) -> None:
    """Raises NotImplementedError with the name of each feature whose value is true."""
    if features := [name for name, is_used in is_used_by_feature.items() if is_used]:
        raise NotImplementedError(f"attnd's vLLM plugin does not support {'; '.join(features)}")


def check_config(config: Any) -> None:
    """Checks a `VllmConfig`. vLLM's CPU runner refuses more, such as speculative decoding."""
    cache, parallel = config.cache_config, config.parallel_config
    refuse_features(
        {
            "--kv-cache-dtype (set ATTND_KV_TYPE instead)": cache.cache_dtype != "auto"
            or cache.sliding_window_cache_dtype,
            "--kv-cache-memory-bytes (use --num-gpu-blocks-override instead)": (
                cache.kv_cache_memory_bytes
            ),
            "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
            "KV connectors and offloading": config.kv_transfer_config or cache.kv_offloading_size,
            "torch.compile": config.compilation_config.mode,
            "LoRA adapters": config.lora_config,
            "weight transfer": config.weight_transfer_config,
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "data parallelism": parallel.data_parallel_size > 1,
            "expert parallelism": parallel.enable_expert_parallel,
        }
    )
    if (model := config.model_config) is not None:
        refuse_features(
            {
                f"quantized weights ({model.quantization})": model.quantization,
                f"the {model.runner_type} runner": model.runner_type != "generate",
                "encoder-decoder models": model.is_encoder_decoder,
                "layers with recurrent state": model.is_hybrid or model.is_attention_free,
                "multimodal inputs (pass --language-model-only)": model.supports_multimodal_inputs,
                "multimodal rotary embeddings (M-RoPE)": model.uses_mrope,
                "sleep mode": model.enable_sleep_mode,
            }
        )
