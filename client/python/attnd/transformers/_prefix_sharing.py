"""Uses the server's prefix cache: skips a prompt's cached tokens, and publishes new ones."""

from __future__ import annotations

import dataclasses
import warnings

import torch
from transformers import PreTrainedModel

from attnd.transformers._cache import BatchCache
from attnd.transformers._history import MODEL_CHANGED_REASON, TokenHistory
from attnd.transformers._inputs import PassInputs
from attnd.transformers._model_digest import ModelHasher
from attnd.transformers._server_model import ServerModel

_FULL_OUTPUT_REASON = (
    "the caller requests logits, hidden states or a loss for all of a prompt's tokens"
)


class PrefixCacheWarning(UserWarning):
    """A prompt cannot use the prefix cache despite `share_prefixes=True`.

    The prompt is computed in full, so its results are correct. Each reason is reported once.
    """


class PrefixSharing:
    """The prefix-cache state of a model that was attached with `share_prefixes=True`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model_class_name = type(model).__name__
        self._hasher = ModelHasher(model)
        self._reported_reasons: set[str] = set()
        # The first digest reads all weights. Computing it now keeps that cost out of a request.
        if self._hasher.find_unhashable_reason() is None:
            self._hasher.compute_digest()

    def warn_once(self, reason: str) -> None:
        if reason not in self._reported_reasons:
            self._reported_reasons.add(reason)
            message = f"{self._model_class_name} cannot use attnd's prefix cache: {reason}"
            warnings.warn(message, PrefixCacheWarning, stacklevel=1)

    def open_sequences(
        self, batch_cache: BatchCache, inputs: PassInputs, server_model: ServerModel
    ) -> tuple[bytes | None, int]:
        """Opens each row's sequence, starting with the columns that are cached for all rows.

        Returns the model's digest and the number of those columns. If the prompt cannot use the
        prefix cache, it opens nothing and returns (None, 0).
        """
        reason = inputs.unshareable_reason or self._hasher.find_unhashable_reason()
        if not server_model.has_fingerprint:
            reason = f"the server's model {server_model.model.name!r} has no fingerprint"
        if reason is not None:
            self.warn_once(reason)
            return None, 0
        model = batch_cache.model
        digest = self._hasher.compute_digest()
        salts = inputs.compute_salts(digest)
        prompts = [
            (ids[row_mask], salt)
            for ids, row_mask, salt in zip(inputs.ids, inputs.non_padding_mask, salts, strict=True)
        ]
        if inputs.output_column_count is None:
            # No column can be skipped. That deserves a warning only if there would be a hit.
            is_reported = _FULL_OUTPUT_REASON in self._reported_reasons
            if not is_reported and any(model.match_prefix(*prompt) for prompt in prompts):
                self.warn_once(_FULL_OUTPUT_REASON)
        elif (column_count := _open_cached_sequences(batch_cache, inputs, prompts)) is not None:
            return digest, column_count
        batch_cache.sequences = [model.open_sequence(salt=salt) for salt in salts]
        batch_cache.stored_mask = inputs.non_padding_mask[:, :0]
        return digest, 0

    def publish_later_pass(
        self, batch_cache: BatchCache, inputs: PassInputs, server_model: ServerModel
    ) -> None:
        """Registers the new token IDs, unless the model has changed since the first pass."""
        digest = batch_cache.history.model_digest
        if digest is None:
            return
        if inputs.unshareable_reason is not None:
            batch_cache.history = dataclasses.replace(batch_cache.history, model_digest=None)
            self.warn_once(inputs.unshareable_reason)
            return
        # Only full pages are shared, so a decode pass that fills no page needs no digest or call.
        is_new_turn = inputs.ids.shape[1] > (inputs.output_column_count or 1)
        lengths = batch_cache.stored_mask.sum(1)
        past_lengths = lengths - inputs.non_padding_mask.sum(1)
        page_tokens = server_model.page_tokens
        if not is_new_turn and torch.equal(lengths // page_tokens, past_lengths // page_tokens):
            return
        is_hashable = self._hasher.find_unhashable_reason() is None
        if is_hashable and self._hasher.compute_digest() == digest:
            batch_cache.register_token_ids()
        else:
            batch_cache.history = TokenHistory(untracked_reason=MODEL_CHANGED_REASON)
            self.warn_once(MODEL_CHANGED_REASON)


def _open_cached_sequences(
    batch_cache: BatchCache, inputs: PassInputs, prompts: list[tuple[torch.Tensor, bytes]]
) -> int | None:
    """Opens each row's cached prefix, truncated to a common column count, and returns that count.

    `prompts` has each row's token IDs and salt. If the rows have no usable common prefix, this
    may instead return None and leave `batch_cache` unchanged.
    """
    model = batch_cache.model
    # One row's miss discards the hits of the others, so check before the server counts any hit.
    if len(prompts) > 1:
        cached_token_counts = [model.match_prefix(*prompt) for prompt in prompts]
        if inputs.count_skippable_columns(cached_token_counts) == 0:
            return None
    sequences = [model.open_sequence(*prompt) for prompt in prompts]
    column_count = inputs.count_skippable_columns([sequence.length(0) for sequence in sequences])
    lengths = inputs.non_padding_mask[:, :column_count].sum(1).tolist()
    if any(
        length < sequence.length(0) and length < sequence.min_truncate
        for sequence, length in zip(sequences, lengths, strict=True)
    ):
        return None
    # Truncation also unregisters the later token IDs. They are registered again after the pass.
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence.truncate(length)
    batch_cache.sequences = sequences
    batch_cache.stored_mask = inputs.non_padding_mask[:, :column_count].clone()
    return column_count
