"""The platform that selects attnd's worker and attention backends."""

import os
from typing import Any

from attnd.vllm._torch_platform import TorchPlatform
from attnd.vllm._unsupported import check_config, refuse_features


class AttndPlatform(TorchPlatform):
    worker_class_name = "attnd.vllm._worker.AttndWorker"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        check_config(vllm_config)
        super().check_and_update_config(vllm_config)
        # By default vLLM kills its workers at once on shutdown, before they release their pools.
        os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "10")

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        """Ignores `selected_backend`, which vLLM itself sets for some models."""
        config = attn_selector_config
        refuse_features(
            {
                f"{config.attn_type} attention": config.attn_type != "decoder",
                "non-causal attention": config.use_non_causal or config.use_mm_prefix,
                "sparse attention": config.use_sparse,
                "reference sliding windows (R-SWA)": config.use_rswa,
            }
        )
        if config.use_mla:
            return "attnd.vllm._latent.LatentBackend"
        return "attnd.vllm._attention.AttndBackend"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Does nothing. The worker sets the block size, since it depends on the server."""
