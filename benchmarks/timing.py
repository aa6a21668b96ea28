"""Timing helpers and constants that the benchmark scripts share."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

# The PyTorch dtype of each KV cache type that is not quantized.
FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def sample_median_ms(timed_step: Callable[[], float], duration: float) -> float:
    """Repeats `timed_step`, which returns its own time in seconds, and returns the median in ms.

    It runs for `duration` seconds, and at least three times.
    """
    samples: list[float] = []
    deadline = time.perf_counter() + duration
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(timed_step())
    return statistics.median(samples) * 1e3


def measure_median_ms(function: Callable[[], object], duration: float) -> float:
    """Like `sample_median_ms`, for a function whose whole call is timed."""
    return sample_median_ms(functools.partial(measure_seconds, function), duration)
