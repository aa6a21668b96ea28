"""Records the token IDs that filled a cache, for the prefix cache and for recovery after a loss."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

from attnd.transformers._inputs import (
    PassInputs,
    PositionEncoding,
    UntrackableError,
    get_rope_regime,
)
from attnd.transformers._model_digest import take_snapshot

# The columns in one pass of a replay. This bounds the memory for activations, and the pages of
# sliding-window layers, while a long conversation is prefilled again.
_REPLAY_CHUNK_COLUMNS = 2048
MODEL_CHANGED_REASON = (
    "the model's weights, modules, hooks or adapters changed during the conversation"
)


def _make_empty_matrix() -> torch.Tensor:
    return torch.zeros((0, 0), dtype=torch.long)


@dataclasses.dataclass(frozen=True)
class TokenHistory:
    """The inputs of a cache's leading columns: those that one unchanged model computed from IDs."""

    # Both are [rows, columns].
    ids: torch.Tensor = dataclasses.field(default_factory=_make_empty_matrix)
    positions: torch.Tensor = dataclasses.field(default_factory=_make_empty_matrix)
    position_encoding: PositionEncoding | None = None
    model_snapshot: object = None  # The result of take_snapshot() at the first pass.
    has_images: bool = False
    model_digest: bytes | None = None  # None if the pages are not published to the prefix cache.
    # Why the cache's remaining columns are not recorded. The default applies if they did not go
    # through the outer model's wrapper.
    untracked_reason: str = "the cache was filled by PEFT, by the decoder alone or before attach()"

    @staticmethod
    def from_first_pass(
        inputs: PassInputs, model_snapshot: object, model_digest: bytes | None
    ) -> TokenHistory:
        return TokenHistory(
            ids=inputs.ids.clone(),
            positions=inputs.positions.clone(),
            position_encoding=inputs.position_encoding,
            model_snapshot=model_snapshot,
            has_images=bool(inputs.images),
            model_digest=model_digest,
        )

    def extend(self, inputs: PassInputs) -> TokenHistory:
        return dataclasses.replace(
            self,
            ids=torch.cat([self.ids, inputs.ids], dim=1),
            positions=torch.cat([self.positions, inputs.positions], dim=1),
        )

    def crop(self, column_count: int) -> TokenHistory:
        return dataclasses.replace(
            self, ids=self.ids[:, :column_count], positions=self.positions[:, :column_count]
        )

    def select_rows(self, indices: list[int]) -> TokenHistory:
        if self.ids.numel() == 0:
            return self
        return dataclasses.replace(self, ids=self.ids[indices], positions=self.positions[indices])

    def check_coverage(self, column_count: int) -> None:
        """Raises `UntrackableError` unless all of a cache's `column_count` columns are recorded."""
        if self.ids.shape[1] != column_count:
            raise UntrackableError(self.untracked_reason)

    def check_next_pass(self, inputs: PassInputs, model_snapshot: object) -> None:
        """Raises `UntrackableError` if one prefill could not reproduce the history and `inputs`."""
        if model_snapshot != self.model_snapshot:
            raise UntrackableError(MODEL_CHANGED_REASON)
        if inputs.images:
            raise UntrackableError("a pass after the first has images")
        if inputs.position_encoding != self.position_encoding:
            raise UntrackableError(
                "the RoPE regime or the source of positions changed between passes"
            )

    def plan_replay(
        self, model: PreTrainedModel, non_padding_mask: torch.Tensor
    ) -> list[dict[str, Any]]:
        """Returns the arguments of passes that rebuild the cache, or raises `UntrackableError`."""
        column_count = non_padding_mask.shape[1]
        self.check_coverage(column_count)
        if self.has_images:
            raise UntrackableError("the conversation has images, which the adapter does not keep")
        if take_snapshot(model) != self.model_snapshot:
            raise UntrackableError(MODEL_CHANGED_REASON)
        assert self.position_encoding is not None
        rope_regime = self.position_encoding.rope_regime
        if get_rope_regime(model.config, int(self.positions.max()) + 1) != rope_regime:
            raise UntrackableError("the cache was cropped to another RoPE regime")
        # LongRoPE's long factors require a single pass: a shorter one would use the short factors.
        chunk_columns = column_count if any(rope_regime) else _REPLAY_CHUNK_COLUMNS
        parameters = inspect.signature(model.forward).parameters
        passes = []
        for begin in range(0, column_count, chunk_columns):
            end = begin + chunk_columns
            arguments: dict[str, Any] = {
                "input_ids": self.ids[:, begin:end],
                "attention_mask": non_padding_mask[:, :end].long(),
                "use_cache": True,
            }
            if not self.position_encoding.has_implicit_positions:
                arguments["position_ids"] = self.positions[:, begin:end]
            if "logits_to_keep" in parameters:
                arguments["logits_to_keep"] = 1
            passes.append(arguments)
        return passes
