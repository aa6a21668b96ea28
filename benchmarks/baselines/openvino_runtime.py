"""Helpers that compile OpenVINO models and run them on PyTorch tensors."""

from collections.abc import Callable
from typing import Any

import openvino as ov
import torch

from baselines.problem import AttentionProblem

VERSION = ov.get_version().split("-")[0]
ELEMENT_TYPES = {
    torch.float32: ov.Type.f32,
    torch.float16: ov.Type.f16,
    torch.bfloat16: ov.Type.bf16,
}


def has_native_arithmetic(dtype: torch.dtype) -> bool:
    """Returns whether this CPU has arithmetic instructions for `dtype`."""
    name = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}[dtype]
    return name in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def compile_model(model: Any, problem: AttentionProblem, settings: dict[str, str]) -> Any:
    base_settings = {
        "INFERENCE_NUM_THREADS": str(problem.shape.threads),
        "INFERENCE_PRECISION_HINT": ELEMENT_TYPES[problem.dtype].get_type_name(),
    }
    return ov.Core().compile_model(model, "CPU", base_settings | settings)


def copy_to_openvino(tensor: torch.Tensor) -> Any:
    copy = ov.Tensor(ELEMENT_TYPES[tensor.dtype], list(tensor.shape))
    torch.from_numpy(copy.data).view(tensor.dtype).copy_(tensor)
    return copy


def make_step(request: Any) -> Callable[[], object]:
    """Returns a function that runs `request` on its bound tensors, with no wrapper or copies."""
    infer = super(ov.InferRequest, request).infer
    return lambda: infer({}, True, True)


def get_output_tensor(request: Any, problem: AttentionProblem) -> torch.Tensor:
    return torch.from_numpy(request.get_output_tensor().data).view(problem.dtype)
