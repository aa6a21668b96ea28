"""NumPy versions of the compiled operators with which vLLM's CPU runner assembles a batch.

`requests` maps each row of the batch to an index in the runner's per-request state. `offsets` holds
the index of each row's first token, followed by the token count. There are no draft tokens.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

_Integers: TypeAlias = npt.NDArray[np.signedinteger[Any]]


def _expand_rows(requests: _Integers, offsets: _Integers) -> tuple[_Integers, _Integers]:
    """Returns, for each token of the batch, its request and its index within its row."""
    counts = np.diff(offsets)
    return requests.repeat(counts), np.arange(offsets[-1]) - offsets[:-1].repeat(counts)


def _gather_block_tables(
    tables: _Integers, output: _Integers, requests: _Integers, block_counts: _Integers, _rows: int
) -> None:
    counts = block_counts[requests]
    width = counts.max(initial=0)
    is_allocated = np.arange(width) < counts[:, None]
    output[: len(requests), :width] = tables[requests, :width] * is_allocated


def _compute_slots(
    tables: _Integers,
    slots: _Integers,
    requests: _Integers,
    offsets: _Integers,
    positions: _Integers,
    block_tokens: int,
    is_enabled: bool,
    padding_slot: int,
) -> None:
    slots.fill(padding_slot)
    if is_enabled:
        block_indices, block_offsets = np.divmod(positions[: offsets[-1]], block_tokens)
        block_ids = tables[requests.repeat(np.diff(offsets)), block_indices].astype(np.int64)
        slots[: offsets[-1]] = block_ids * block_tokens + block_offsets


def _copy_prompt_tokens(
    input_ids: _Integers,
    _draft_inputs: _Integers,
    requests: _Integers,
    offsets: _Integers,
    token_ids: _Integers,
    _prefill_lengths: _Integers,
    computed_counts: _Integers,
) -> None:
    """Fills in every row. That is right for decoding rows too, as `token_ids` has their outputs."""
    token_requests, indices = _expand_rows(requests, offsets)
    input_ids[: offsets[-1]] = token_ids[token_requests, computed_counts[token_requests] + indices]


def _get_next_prompt_tokens(
    _token_count: int,
    offsets: _Integers,
    requests: _Integers,
    computed_counts: _Integers,
    token_ids: _Integers,
) -> _Integers:
    """Returns the token that follows each token. It is arbitrary for a prompt's last token."""
    token_requests, indices = _expand_rows(requests, offsets)
    positions = np.minimum(computed_counts[token_requests] + indices + 1, token_ids.shape[1] - 1)
    return np.asarray(token_ids[token_requests, positions], np.int64)


def _compute_positions(
    requests: _Integers,
    offsets: _Integers,
    computed_counts: _Integers,
    positions: _Integers,
    context_lengths: _Integers,
) -> None:
    token_requests, indices = _expand_rows(requests, offsets)
    positions[: offsets[-1]] = computed_counts[token_requests] + indices
    context_lengths[: len(requests)] = computed_counts[requests] + np.diff(offsets)
    context_lengths[len(requests) :] = 0


def _copy_sampled_tokens(
    input_ids: _Integers,
    requests: _Integers,
    last_sampled_ids: _Integers,
    offsets: _Integers,
    context_lengths: _Integers,
    prefill_lengths: _Integers,
    *_draft_arguments: object,
) -> _Integers:
    """Fills in the input of each decoding row, and returns the index of each row's last token."""
    last_indices = offsets[1:].astype(np.int64) - 1
    is_decoding = context_lengths > prefill_lengths[requests]
    input_ids[last_indices[is_decoding]] = last_sampled_ids[requests[is_decoding], 0]
    return last_indices


def _record_sampled_tokens(
    requests: _Integers,
    computed_counts: _Integers,
    last_sampled_ids: _Integers,
    _histogram: None,
    sampled_ids: _Integers,
    sampled_counts: _Integers,
    _rejected_counts: _Integers,
    offsets: _Integers,
    token_ids: _Integers,
    lengths: _Integers,
) -> None:
    computed_counts[requests] += np.diff(offsets)
    # A row in the middle of a chunked prefill has no sampled token.
    has_token = sampled_counts > 0
    requests, new_ids = requests[has_token], sampled_ids[has_token, 0]
    last_sampled_ids[requests, 0] = new_ids
    token_ids[requests, lengths[requests]] = new_ids
    lengths[requests] += 1


def _adapt_to_tensors(operator: Callable[..., _Integers | None]) -> Callable[..., Any]:
    """Passes tensors as NumPy views, on which a small operation takes a fraction of the time."""

    @functools.wraps(operator)
    def call_operator(*arguments: object) -> torch.Tensor | None:
        views = (value.numpy() if isinstance(value, torch.Tensor) else value for value in arguments)
        result = operator(*views)
        return None if result is None else torch.from_numpy(result)

    return call_operator


# The keys are the names of the functions in vllm._cpu_ops.
OPERATORS = {
    "gather_block_table_cpu": _adapt_to_tensors(_gather_block_tables),
    "compute_slot_mapping_cpu": _adapt_to_tensors(_compute_slots),
    "prepare_prefill_inputs_cpu": _adapt_to_tensors(_copy_prompt_tokens),
    "get_prompt_logprobs_token_ids_cpu": _adapt_to_tensors(_get_next_prompt_tokens),
    "prepare_pos_seq_lens_cpu": _adapt_to_tensors(_compute_positions),
    "combine_sampled_and_draft_tokens_cpu": _adapt_to_tensors(_copy_sampled_tokens),
    "post_update_cpu": _adapt_to_tensors(_record_sampled_tokens),
}
