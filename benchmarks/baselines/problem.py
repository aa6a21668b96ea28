"""A workload's inputs for the baseline libraries, and the check of their outputs."""

import copy
import dataclasses
from collections.abc import Callable

import torch
from native import WorkloadShape
from timing import FLOAT_TYPES

# Limits on the relative L2 error of the output. A wrong mask or layout gives an error of about 1.
_QUANTIZED_TOLERANCES = {"int8": 0.05, "fp8": 0.1, "int4": 0.25}
_FLOAT_TOLERANCE = 0.03


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to compute a problem with one library, such as a choice of tensor layout."""

    name: str
    run_step: Callable[[], object]
    # Takes the result of the last run_step(). Returns the attention output, in any shape that can
    # be reshaped to [sequence_count, query_len, q_heads, dim or v_dim].
    get_output: Callable[[object], torch.Tensor]


def is_supported_by_baselines(shape: WorkloadShape) -> bool:
    """Returns whether it is a causal or sliding-window step on sequences of equal lengths."""
    features = (shape.tree, shape.chunk, shape.softcap, shape.alibi, shape.sinks)
    is_uniform = len({*zip(shape.cached, shape.new, strict=True)}) == 1
    return shape.call == "step" and is_uniform and not any(features) and not shape.sinks_per_step


class AttentionProblem:
    """Random Q, K and V for a workload.

    Q is [sequence_count, query_len, q_heads, dim]. K and V are [slots, kv_heads, head size]. The
    first `prefix_len` slots hold the shared prefix, and each sequence's other tokens follow.
    """

    def __init__(self, shape: WorkloadShape) -> None:
        self.shape = shape
        self.sequence_count, self.query_len = len(shape.new), shape.new[0]
        # Omit the tokens that are outside every query's sliding window.
        omitted_count = max(0, shape.cached[0] + 1 - shape.window) if shape.window else 0
        self.kv_len = shape.cached[0] + self.query_len - omitted_count
        self.prefix_len = max(0, shape.shared - omitted_count)
        self.dtype = FLOAT_TYPES.get(shape.type, torch.bfloat16)
        self.tolerance = _QUANTIZED_TOLERANCES.get(shape.type, _FLOAT_TOLERANCE)
        self.scale: float = shape.dim**-0.5

        slot_count = self.prefix_len + self.sequence_count * (self.kv_len - self.prefix_len)
        self.q = torch.randn(self.sequence_count, self.query_len, shape.q_heads, shape.dim).to(
            self.dtype
        )
        self.k = torch.randn(slot_count, shape.kv_heads, shape.dim).to(self.dtype)
        self.v = (
            self.k[..., : shape.v_dim]
            if shape.latent
            else torch.randn(slot_count, shape.kv_heads, shape.v_dim).to(self.dtype)
        )

    def convert_to_f32(self) -> "AttentionProblem":
        converted = copy.copy(self)
        converted.dtype = torch.float32
        converted.q, converted.k, converted.v = (
            tensor.float() for tensor in (self.q, self.k, self.v)
        )
        return converted

    def get_slots(self, sequence_index: int) -> torch.Tensor:
        """Returns the index into K and V of each of a sequence's tokens."""
        slots = torch.arange(self.kv_len)
        slots[self.prefix_len :] += sequence_index * (self.kv_len - self.prefix_len)
        return slots

    def make_mask(self) -> torch.Tensor:
        """Returns the [query_len, kv_len] boolean attention mask, which every sequence shares."""
        positions = torch.arange(self.kv_len)
        distance = positions[-self.query_len :, None] - positions
        return (distance >= 0) & (distance < (self.shape.window or self.kv_len))

    def make_dense_batch(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns Q, K and V as [batch, heads, tokens, dim], and a [queries, keys] boolean mask.

        Sequences with a shared prefix become one batch entry, so the prefix is read only once.
        """
        batch_size, visible = self.sequence_count, self.make_mask()
        if self.prefix_len:
            batch_size, sequence_mask = 1, visible
            visible = torch.zeros(
                self.sequence_count, self.query_len, len(self.k), dtype=torch.bool
            )
            for sequence_index in range(self.sequence_count):
                visible[sequence_index, :, self.get_slots(sequence_index)] = sequence_mask
        q, k, v = (
            tensor.reshape(batch_size, -1, *tensor.shape[-2:]).transpose(1, 2).contiguous()
            for tensor in (self.q, self.k, self.v)
        )
        return q, k, v, visible.flatten(0, -2)

    def compute_error(self, output: torch.Tensor) -> float:
        """Returns the largest relative error against an f32 reference.

        It checks the first, middle and last query tokens of the first and last sequences.
        """
        output = output.reshape(*self.q.shape[:3], -1)[..., : self.shape.v_dim]
        visible = self.make_mask()
        errors = []
        for sequence_index in {0, self.sequence_count - 1}:
            k, v = (tensor[self.get_slots(sequence_index)].float() for tensor in (self.k, self.v))
            for token_index in {0, self.query_len // 2, self.query_len - 1}:
                q = self.q[sequence_index, token_index].float()
                q = q.unflatten(0, (self.shape.kv_heads, -1))
                scores = torch.einsum("hgd,khd->hgk", q, k) * self.scale
                weights = scores.masked_fill(~visible[token_index], -torch.inf).softmax(-1)
                expected = torch.einsum("hgk,khd->hgd", weights, v).flatten(0, 1)
                actual = output[sequence_index, token_index].float()
                errors.append((actual - expected).norm() / expected.norm())
        return float(torch.stack(errors).max())
