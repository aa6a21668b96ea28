"""A CPU platform that computes every layer except attention with PyTorch.

vLLM's built-in CPU platform needs compiled operators and Triton, which its wheel does not have.
This one is independent of attnd, so the benchmark also runs vLLM's own attention on it.
"""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum


class TorchPlatform(CpuPlatform):
    # Out-of-tree platforms get the PyTorch implementation of each layer.
    _enum = PlatformEnum.OOT
    worker_class_name: str

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        # vllm.config imports the current platform, so this module cannot import it at the top.
        from vllm.config.compilation import CompilationMode
        from vllm.config.utils import is_runtime_default

        if is_runtime_default(vllm_config.compilation_config.mode):
            vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Replaces the base class's method, which requires Triton on x86."""
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = cls.worker_class_name
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.kernel_config.enable_jit_warmup = False
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Makes each layer call attention directly, instead of through PyTorch's dispatcher."""
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """Does nothing, because there are no compiled operators to import."""
