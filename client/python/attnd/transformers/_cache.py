"""A transformers cache whose K and V are stored in sequences on the server."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

from attnd import Error, Model, Sequence
from attnd._errors import invalid_argument_error
from attnd.transformers._history import TokenHistory
from attnd.transformers._local_cache import LocalTensors, read_local_cache, upload_local_cache
from attnd.transformers._retry import is_sequence_lost, retry_while_unavailable
from attnd.transformers._unsupported import UnsupportedFeatureError


class BatchCache:
    """The KV cache of a padded batch, as one server sequence for each row.

    transformers counts columns, which include padding, but the server stores no padding.
    `stored_mask` relates the two. If the server loses the sequences, `stored_mask` and `history`
    still track every crop and reordering, so that the next pass can prefill them again.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.is_in_pass = False
        self.clear()

    def clear(self) -> None:
        self.sequences: list[Sequence] = []
        # [rows, columns]: True for each token that is in the cache.
        self.stored_mask = torch.zeros((0, 0), dtype=torch.bool)
        self.history = TokenHistory()
        # The message of the error that reported the sequences as lost, until they are restored.
        self.loss_message: str | None = None
        # The K and V of a converted local cache. The first pass uploads them, because only its
        # mask identifies their padding columns.
        self.local_tensors: LocalTensors = {}
        # True while the sequences may be longer than `stored_mask` specifies.
        self._has_pending_truncation = False

    def __deepcopy__(self, memo: dict[int, Any]) -> BatchCache:
        self._call_server(self._flush_truncation)
        clone = copy.copy(self)
        clone._call_server(
            lambda: clone._select_sequences(range(len(self.sequences)), should_fork_all=True)
        )
        return clone

    @property
    def column_count(self) -> int:
        return self.stored_mask.shape[1]

    def begin_pass(
        self, batch_size: int, new_column_count: int, non_padding_mask: torch.Tensor | None
    ) -> torch.Tensor:
        """Makes the sequences match the mask of the cached columns. Returns the new columns' mask.

        `non_padding_mask` covers the cached and the new columns. None means no padding.
        """
        if self.loss_message is not None:
            raise Error("DATA_LOSS", self.loss_message)
        self._flush_truncation()
        if self.column_count == 0 and len(self.sequences) != batch_size:
            self.sequences = [self.model.open_sequence() for _ in range(batch_size)]
            self.stored_mask = torch.zeros((batch_size, 0), dtype=torch.bool)
        shape = (len(self.stored_mask), self.column_count + new_column_count)
        if non_padding_mask is None:
            non_padding_mask = torch.ones((batch_size, shape[1]), dtype=torch.bool)
        if non_padding_mask.shape != shape:
            raise invalid_argument_error(
                f"attention_mask has shape {list(non_padding_mask.shape)}; expected {list(shape)}, "
                f"for the cache's {self.column_count} columns and {new_column_count} new ones"
            )
        past_mask = non_padding_mask[:, : self.column_count]
        if self.local_tensors:
            self.sequences = [self.model.open_sequence() for _ in range(batch_size)]
            upload_local_cache(self.local_tensors, past_mask, self.model, self.sequences)
            self.stored_mask, self.local_tensors = past_mask.clone(), {}
        elif not torch.equal(past_mask, self.stored_mask):
            self._drop_masked_suffixes(past_mask)
        return non_padding_mask[:, self.column_count :]

    def _drop_masked_suffixes(self, past_mask: torch.Tensor) -> None:
        """Truncates the rows whose last stored tokens `past_mask` marks as padding.

        generate() keeps feeding padding tokens to a row that has finished. They are stored, and the
        mask of the conversation's next turn excludes them.
        """
        lengths = past_mask.sum(1, keepdim=True)
        if not torch.equal(past_mask, self.stored_mask & (self.stored_mask.cumsum(1) <= lengths)):
            raise invalid_argument_error(
                "attention_mask differs from the one that the cache was filled with; "
                "it may additionally mask only the last tokens of a row"
            )
        self._check_truncation(past_mask)
        self._truncate(past_mask.clone())
        self._flush_truncation()

    def end_pass(self, non_padding_mask: torch.Tensor) -> None:
        """Records the new columns of a pass that has succeeded."""
        self.stored_mask = torch.cat([self.stored_mask, non_padding_mask], dim=1)

    def roll_back(self, error: BaseException) -> None:
        """Undoes a pass that failed with `error`."""
        if is_sequence_lost(error):
            self._record_loss(error)
        if self.column_count == 0:
            self.clear()
        self._truncate(self.stored_mask)

    def _truncate(self, stored_mask: torch.Tensor) -> None:
        """Truncates to `stored_mask`. If that fails, the next call retries it and can raise."""
        self.stored_mask = stored_mask
        self._has_pending_truncation = True
        with contextlib.suppress(Error):
            self._flush_truncation()

    def _flush_truncation(self) -> None:
        if self._has_pending_truncation:
            lengths = self.stored_mask.sum(1).tolist()
            for sequence, length in zip(self.sequences, lengths, strict=False):
                sequence.truncate(length)
            self._has_pending_truncation = False

    def _record_loss(self, error: BaseException) -> None:
        self.sequences = []
        if self.column_count > 0 and self.loss_message is None:
            self.loss_message = str(error)

    def _call_server(self, call: Callable[[], None]) -> None:
        """Runs `call` between passes. Lost sequences are recorded for the next pass to restore."""
        try:
            if self.loss_message is None:
                retry_while_unavailable(call)
        except Error as error:
            if not is_sequence_lost(error):
                raise
            self._record_loss(error)

    def make_loss_error(self, reason: str) -> Error:
        """Returns the error for lost sequences that cannot be restored because of `reason`."""
        return Error(
            "DATA_LOSS",
            "the KV cache was lost, as after a server restart or an expired lease "
            f"({self.loss_message}), and cannot be prefilled again: {reason}; "
            "pass the whole conversation with an empty cache",
        )

    def restore_sequences(self, replacement: BatchCache) -> None:
        """Replaces lost sequences with those of a cache that holds the same tokens."""
        self.sequences, self.history = replacement.sequences, replacement.history
        self.model, self.loss_message = replacement.model, replacement.loss_message
        self._has_pending_truncation = False

    def register_token_ids(self) -> None:
        """Sends the token IDs that the server lacks. `history` must cover all columns."""
        # The pass has already succeeded, so the next pass handles a server failure.
        with contextlib.suppress(Error):
            for sequence, ids, row_mask in zip(
                self.sequences, self.history.ids, self.stored_mask, strict=True
            ):
                sequence.extend_tokens(ids[row_mask][sequence.named_tokens :])

    def crop(self, stored_mask: torch.Tensor) -> None:
        """Drops trailing columns. `stored_mask` is the mask of the columns that remain."""
        self._call_server(lambda: self._check_truncation(stored_mask))
        self._truncate(stored_mask)
        self.history = self.history.crop(self.column_count)
        if self.column_count == 0 and self.loss_message is not None:
            self.clear()

    def _check_truncation(self, stored_mask: torch.Tensor) -> None:
        """Raises if a sliding window has freed tokens that a row would need after truncation.

        Checking every row first prevents a truncation that succeeds for only some rows.
        """
        if not any(layer.window or layer.chunk for layer in self.model.layers):
            return
        for sequence, length in zip(self.sequences, stored_mask.sum(1).tolist(), strict=True):
            if length < sequence.length(0) and length < (min_length := sequence.min_truncate):
                raise invalid_argument_error(
                    f"cannot truncate a row to {length} tokens; its sliding window requires at "
                    f"least {min_length}, so attach with a larger rewind"
                )

    def select_rows(self, indices: list[int]) -> None:
        """Makes row i the previous row `indices[i]`. A row that is selected again is forked."""
        self._call_server(lambda: self._select_sequences(indices))
        self.stored_mask = self.stored_mask[indices]
        self.history = self.history.select_rows(indices)

    def _select_sequences(self, indices: Iterable[int], should_fork_all: bool = False) -> None:
        self._flush_truncation()
        used_indices: set[int] = set()
        sequences = []
        for index in indices:
            source = self.sequences[index]
            sequences.append(source.fork() if should_fork_all or index in used_indices else source)
            used_indices.add(index)
        self.sequences = sequences


class RemoteCacheLayer(CacheLayerMixin):
    """A layer of a `DynamicCache` that stores no tensors, and delegates to a `BatchCache`.

    All layers share one `BatchCache`. transformers applies each crop or reordering to every layer,
    so only the first layer forwards it.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, batch_cache: BatchCache, is_first: bool) -> None:
        self.keys = self.values = None
        self.batch_cache = batch_cache
        self.is_first = is_first

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        """Some models read this to distinguish the first pass from later ones."""
        return self.batch_cache.column_count > 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Does nothing, because there is nothing to allocate."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns only the new K and V. The attention call sends them to the server."""
        if not self.batch_cache.is_in_pass:
            raise invalid_argument_error(
                "this cache is on an attnd server; expected a model that is attached to it"
            )
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.batch_cache.column_count + query_length, 0

    def get_seq_length(self) -> int:
        return self.batch_cache.column_count

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.batch_cache.clear()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise invalid_argument_error(
                f"crop takes the columns to remove as a negative number; got {tokens_to_remove}"
            )
        if self.is_first and tokens_to_remove < 0:
            self.batch_cache.crop(self.batch_cache.stored_mask[:, :tokens_to_remove])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.is_first and self.batch_cache.column_count > 0:
            self.batch_cache.select_rows(self._get_row_indices()[indices].tolist())

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(self._get_row_indices().repeat_interleave(repeats))

    def _get_row_indices(self) -> torch.Tensor:
        return torch.arange(len(self.batch_cache.stored_mask))


@contextlib.contextmanager
def convert_to_remote_cache(cache: Any, model: Model) -> Iterator[BatchCache]:
    """Yields the `BatchCache` of a transformers cache, or a temporary one if `cache` is None.

    A local cache is converted in place, so that the caller can pass the same object again. An
    exception in the `with` block undoes the conversion.
    """
    if cache is None:
        yield BatchCache(model)
        return
    if type(cache) is not DynamicCache or cache.offloading:
        raise UnsupportedFeatureError(
            f"a {type(cache).__name__} or an offloaded cache; use a DynamicCache with no offloading"
        )
    original_layers, column_count = cache.layers, cache.get_seq_length()
    if original_layers and isinstance(first_layer := original_layers[0], RemoteCacheLayer):
        owner = first_layer.batch_cache.model
        if owner is model or (owner.name == model.name and column_count > 0):
            yield first_layer.batch_cache
            return
        if column_count > 0:
            raise invalid_argument_error(
                f"the cache belongs to the server's model {owner.name!r} ({owner.kv_type}), not to "
                f"{model.name!r} ({model.kv_type}); after a cast or attach(), use an empty cache"
            )
    batch_cache = BatchCache(model)
    if column_count > 0:
        batch_cache.local_tensors = read_local_cache(cache, model)
        row_count = len(batch_cache.local_tensors[0][0])
        batch_cache.stored_mask = torch.ones((row_count, column_count), dtype=torch.bool)
    cache.layers = [RemoteCacheLayer(batch_cache, index == 0) for index in range(len(model.layers))]
    try:
        yield batch_cache
    except BaseException:
        cache.layers = original_layers
        raise
