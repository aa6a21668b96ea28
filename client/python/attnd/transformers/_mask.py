"""Describes a transformers attention mask by its window, chunk size, spans and padding.

transformers defines a mask as a function of (batch, head, query, key) indices. Only that function
is authoritative, so a description derived from the config is verified against it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function

from attnd.transformers._unsupported import UnsupportedFeatureError

# The number of (query, key) pairs that are evaluated at once, which bounds the memory use.
_MAX_PAIRS_PER_CHUNK = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False)
class MaskSpec:
    """The description of a causal mask, which attention layers receive instead of a tensor."""

    window: int | None = None
    chunk: int | None = None
    non_padding_mask: torch.Tensor | None = None  # [batch, cached and new columns]
    # [batch, new columns]: True where a token also attends to the next one, as within an image.
    # None if no token does.
    attends_to_next: torch.Tensor | None = None
    # A window that the context does not exceed yet, so the mask is the same with or without it.
    inactive_window: int | None = None
    # Set if attnd cannot represent the mask. The layer that receives the mask raises the error,
    # because the mask may be created outside the decoder's forward().
    unsupported_reason: str | None = None
    # Set if only this many of the last new columns have queries.
    query_count: int | None = None

    def __getitem__(self, index: Any) -> MaskSpec:
        """Supports only `mask[:, :, -n:, :]`.

        Gemma-4 uses it to run its KV-sharing layers only on the columns whose logits are requested.
        """
        match index:
            case (batch, heads, slice(start=int(start), stop=None, step=None), keys) if (
                start <= 0 and batch == heads == keys == slice(None)
            ):
                return dataclasses.replace(self, query_count=-start or None)
        raise UnsupportedFeatureError("attention code that indexes its mask")

    def get_spans(self, non_padding_mask: torch.Tensor) -> list[list[tuple[int, int]]] | None:
        """Returns each row's bidirectional spans, as (begin, end) among its new non-padding tokens.

        `non_padding_mask` covers the new columns.
        """
        if self.attends_to_next is None:
            return None
        # The difference is 1 in the first column of a span, and -1 in its last column.
        edges = torch.nn.functional.pad(self.attends_to_next.int(), (1, 0)).diff()
        token_indices = non_padding_mask.cumsum(1) - non_padding_mask.int()
        spans = []
        for row, row_edges in enumerate(edges):
            begins = token_indices[row][row_edges > 0]
            ends = (token_indices[row] + non_padding_mask[row])[row_edges < 0]
            spans.append(list(zip(begins.tolist(), ends.tolist(), strict=True)))
        return spans


def make_mask_spec(
    batch_size: int,
    q_length: int,
    q_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: torch.Tensor | None,
    local_size: int | None = None,
    use_vmap: bool = False,
    config: Any = None,
    **_: Any,
) -> MaskSpec:
    """Implements transformers' `AttentionMaskInterface`."""
    # `local_size` is either a chunk size or a window, and only the config says which.
    is_chunked = local_size == getattr(config, "attention_chunk_size", None)
    mask = MaskSpec(
        window=None if is_chunked else local_size,
        chunk=local_size if is_chunked else None,
        non_padding_mask=attention_mask,
    )
    if mask_function is causal_mask_function:
        return mask
    verifier = _MaskVerifier(mask_function, batch_size, range(q_offset, q_offset + q_length))
    try:
        mask = dataclasses.replace(mask, attends_to_next=verifier.find_attends_to_next())
        candidates = [mask]
        # transformers sets `use_vmap` if the model combines the mask with a function of its own.
        if not use_vmap and mask.attends_to_next is None:
            matches = verifier.matches_at_boundaries
        else:
            matches = verifier.matches_all_pairs
            # If the window is one of several combined functions, there is no `local_size`.
            window = local_size or getattr(config, "sliding_window", None)
            if local_size is None and window is not None:
                inactive_window = window if window >= q_offset + q_length else None
                candidates = [
                    dataclasses.replace(mask, inactive_window=inactive_window),
                    dataclasses.replace(mask, window=window),
                ]
        for candidate in candidates:
            if matches(candidate):
                return candidate
    except (IndexError, RuntimeError):
        pass  # The mask function does not support tensors of indices.
    return MaskSpec(
        unsupported_reason="a mask that is not causal, windowed or chunked, apart from whole spans"
    )


def validate_mask(mask: object) -> MaskSpec:
    """Returns the mask that a layer received, or raises `UnsupportedFeatureError`."""
    if not isinstance(mask, MaskSpec):
        raise UnsupportedFeatureError("a custom attention mask, such as a 4D one")
    if mask.unsupported_reason is not None:
        raise UnsupportedFeatureError(mask.unsupported_reason)
    return mask


class _MaskVerifier:
    """Compares a `MaskSpec` with a mask function. Index tensors are [batch, queries, keys]."""

    def __init__(
        self, mask_function: Callable[..., torch.Tensor], batch_size: int, query_columns: range
    ) -> None:
        self._mask_function = mask_function
        self._rows = torch.arange(batch_size)[:, None, None]
        self._column_count = query_columns.stop
        queries = torch.arange(query_columns.start, query_columns.stop)
        self._queries = queries[None, :, None].expand(batch_size, -1, -1)

    def _evaluate_mask(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return self._mask_function(self._rows, torch.zeros_like(self._rows), queries, keys)

    def find_attends_to_next(self) -> torch.Tensor | None:
        """Returns the value of `MaskSpec.attends_to_next`."""
        if self._queries.shape[1] == 1:
            return None
        attends_to_next = self._evaluate_mask(self._queries[:, :-1], self._queries[:, 1:])[:, :, 0]
        return torch.nn.functional.pad(attends_to_next, (0, 1)) if attends_to_next.any() else None

    def _get_first_keys(self, mask: MaskSpec) -> torch.Tensor:
        """Returns the first key that each query attends to. It may be negative."""
        if mask.chunk is None:
            return self._queries + 1 - (mask.window or self._column_count)
        # Chunks start at a row's first non-padding token.
        left_padding: torch.Tensor | int = 0
        if mask.non_padding_mask is not None:
            left_padding = (mask.non_padding_mask.cumsum(1) == 0).sum(1)[:, None, None]
        return self._queries - (self._queries - left_padding) % mask.chunk

    def matches_at_boundaries(self, mask: MaskSpec) -> bool:
        """Tests the two keys around each end of every query's key range, in linear time."""
        first_keys, queries = self._get_first_keys(mask), self._queries
        keys = torch.cat([first_keys - 1, first_keys, queries, queries + 1], dim=2)
        keys = keys.clamp(0, self._column_count - 1)
        expected = (keys >= first_keys) & (keys <= queries)
        return bool((self._evaluate_mask(queries, keys) == expected).all())

    def matches_all_pairs(self, mask: MaskSpec) -> bool:
        """Tests every (query, key) pair, in quadratic time. A custom mask function requires it."""
        last_keys = self._queries
        if mask.attends_to_next is not None:
            # A query in a span attends up to the first token that does not attend to its successor.
            span_ends = last_keys.masked_fill(mask.attends_to_next[:, :, None], self._column_count)
            last_keys = span_ends.flip(1).cummin(1).values.flip(1)
        keys = torch.arange(self._column_count)[None, None]
        queries_per_chunk = max(1, _MAX_PAIRS_PER_CHUNK // (self._column_count * len(self._rows)))
        chunks = (
            indices.split(queries_per_chunk, 1)
            for indices in (self._queries, self._get_first_keys(mask), last_keys)
        )
        return all(
            (self._evaluate_mask(queries, keys) == ((keys >= first) & (keys <= last))).all()
            for queries, first, last in zip(*chunks, strict=True)
        )
