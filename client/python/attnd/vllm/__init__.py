"""A vLLM plugin that keeps the KV cache in an attnd block pool. See docs/guides/vllm.md.

vLLM calls the two entry points below in each of its processes. They do nothing unless the
environment variable ATTND_SERVER is set, and they import PyTorch and vLLM only if it is.
"""

import importlib.metadata

from attnd.vllm._settings import get_server_address

# The plugin depends on vLLM's internal interfaces, which change with every release.
VLLM_VERSION = "0.36.0"


def get_platform_class_name() -> str | None:
    """Returns the plugin's platform, or None to keep the one that vLLM has detected."""
    if not get_server_address() or _has_visible_gpu():
        return None
    return "attnd.vllm._platform.AttndPlatform"


def check_environment() -> None:
    """Stops vLLM if ATTND_SERVER is set but the plugin cannot run.

    `get_platform_class_name` cannot do so, because vLLM ignores its exceptions.
    """
    if not get_server_address():
        return
    version = importlib.metadata.version("vllm")
    if version.partition("+")[0] != VLLM_VERSION:
        raise NotImplementedError(f"attnd requires vLLM {VLLM_VERSION}, but {version} is installed")
    if _has_visible_gpu():
        raise NotImplementedError(
            "attnd does not support vLLM on a CUDA or ROCm device; set CUDA_VISIBLE_DEVICES to an "
            "empty string to run the model on the CPU, or unset ATTND_SERVER"
        )

    from vllm.platforms import current_platform

    from attnd.vllm._platform import AttndPlatform

    if not isinstance(current_platform, AttndPlatform):
        raise NotImplementedError(
            f"ATTND_SERVER is set, but vLLM selected {type(current_platform).__name__}; unset "
            "VLLM_TARGET_DEVICE, and include attnd in VLLM_PLUGINS if that is set"
        )


def _has_visible_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0
