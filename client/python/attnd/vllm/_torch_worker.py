"""The worker of `TorchPlatform`."""

import contextlib
from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.cpu_worker import CPUWorker

from attnd.vllm import _batch_operators, _experts, _sampling_operators


class TorchWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # CPUWorker's constructor is skipped, because it calls a compiled operator.
        gpu_worker.Worker.__init__(self, *args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = True
        for name, operator in (_batch_operators.OPERATORS | _sampling_operators.OPERATORS).items():
            setattr(_cpu_ops, name, operator)
        _experts.select_cpu_router()
        # vLLM would limit PyTorch to one thread, as suits a worker that only drives a GPU.
        gpu_worker.set_torch_threads_for_runtime = lambda: None
        # Some layers use torch.compile in any mode, which would need a C++ compiler at run time.
        torch.compiler.set_stance("force_eager")

    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.nullcontext[None]:
        """Replaces the base class's method, which needs an allocator that supports sleep mode."""
        return contextlib.nullcontext()

    def _should_warm_up_model(self) -> bool:
        """Skips a forward pass of the largest batch, which only serves to compile and profile."""
        return False

    def compile_or_warm_up_model(self) -> Any:
        # A layer that cannot run then fails at start-up. The token goes to vLLM's null block.
        self.model_runner._dummy_run(1, is_profile=True)
        return super().compile_or_warm_up_model()
