"""The baseline: a vLLM platform like attnd's, but with vLLM's own CPU attention and KV cache."""

import os

import torch

from attnd.vllm._torch_platform import TorchPlatform


def get_platform_class_name() -> str:
    return "native_attention.NativeAttentionPlatform"


class NativeAttentionPlatform(TorchPlatform):
    worker_class_name = "attnd.vllm._torch_worker.TorchWorker"

    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(os.environ["NATIVE_ATTENTION_KERNEL"])
        if torch.cpu._is_amx_tile_supported():
            torch.cpu._init_amx()
