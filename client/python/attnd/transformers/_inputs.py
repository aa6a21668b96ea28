"""Parses a pass's arguments into the token IDs, positions and images that determine K and V.

A pass that depends on anything else is untrackable. It still runs, but it can neither use the
prefix cache nor be replayed after a loss.
"""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import torch
from transformers import PreTrainedModel

from attnd.transformers._model_digest import hash_tensors, is_dense_cpu_tensor
from attnd.transformers._probe import TOKEN_TYPE_ARGUMENTS, ProbeResult

_PER_COLUMN_ARGUMENTS = ("input_ids", "position_ids", *TOKEN_TYPE_ARGUMENTS)
_IMAGE_ARGUMENTS = ("pixel_values", "mm_encoder_outputs")
# With any of these, as an argument or in the config, the caller gets a result for every token.
_FULL_OUTPUT_ARGUMENTS = ("labels", "output_hidden_states", "output_router_logits")
_OTHER_ARGUMENTS = ("attention_mask", "cache", "logits_to_keep", "return_dict", "use_cache")
_KNOWN_ARGUMENTS = frozenset(
    _PER_COLUMN_ARGUMENTS + _IMAGE_ARGUMENTS + _FULL_OUTPUT_ARGUMENTS + _OTHER_ARGUMENTS
)


class UntrackableError(Exception):
    """Token IDs do not determine the K and V of a pass or a cache. The message gives the reason."""


@dataclasses.dataclass(frozen=True)
class PositionEncoding:
    """How a pass encodes positions. One prefill can replace several passes only if they agree."""

    rope_regime: tuple[bool, ...]  # See get_rope_regime().
    has_implicit_positions: bool  # The model derives positions that the adapter does not know.


@dataclasses.dataclass(frozen=True)
class PassInputs:
    """The parsed arguments of a trackable pass."""

    arguments: dict[str, Any]
    # These four are [rows, new columns].
    ids: torch.Tensor
    positions: torch.Tensor
    non_padding_mask: torch.Tensor
    image_token_mask: torch.Tensor
    images: list[torch.Tensor]
    position_encoding: PositionEncoding
    # The number of trailing columns for which the caller gets results. None means all of them.
    output_column_count: int | None
    # Set if the same tokens could have different K and V in another prompt.
    unshareable_reason: str | None

    def compute_salts(self, model_digest: bytes) -> list[bytes]:
        """Returns each row's prefix-cache salt.

        Image features fill the placeholder tokens of all rows in order. A row's images are thus
        identified by the digest of all images, and the offset of the row's first placeholder.
        """
        images_digest = hash_tensors(self.images) if self.images else b""
        image_token_counts = self.image_token_mask.sum(1)
        offsets = (image_token_counts.cumsum(0) - image_token_counts).tolist()
        rope_regime = self.position_encoding.rope_regime
        salts = []
        for offset, token_count in zip(offsets, image_token_counts.tolist(), strict=True):
            row_images = (images_digest, offset) if token_count else None
            key = repr((model_digest, rope_regime, row_images))
            salts.append(hashlib.sha256(key.encode()).digest())
        return salts

    def count_skippable_columns(self, cached_token_counts: list[int]) -> int:
        """Returns how many leading columns need no computation, given each row's cached tokens.

        The skipped columns contain either all image tokens or none of them.
        """
        if self.output_column_count is None:
            return 0
        is_cached = self.non_padding_mask.cumsum(1) <= torch.tensor(cached_token_counts)[:, None]
        max_column_count = self.ids.shape[1] - self.output_column_count
        column_count = max(0, min(int(is_cached.sum(1).min()), max_column_count))
        if self.image_token_mask[:, column_count:].any():
            first_image_column = int(self.image_token_mask.any(0).nonzero()[0])
            return min(column_count, first_image_column)
        return column_count

    def skip_columns(self, column_count: int) -> dict[str, Any]:
        """Returns the arguments for a pass over the columns after the first `column_count`."""
        if column_count == 0:
            return self.arguments
        arguments = dict(self.arguments)
        # With a non-empty cache, a model may derive positions from an earlier request's state.
        if arguments.get("position_ids") is None:
            arguments["position_ids"] = self.positions
        for name in _PER_COLUMN_ARGUMENTS:
            if arguments.get(name) is not None:
                arguments[name] = arguments[name][..., column_count:]
        if self.image_token_mask[:, :column_count].any():
            for name in _IMAGE_ARGUMENTS:
                arguments.pop(name, None)
        return arguments


def _is_set(value: Any) -> bool:
    if isinstance(value, dict):
        return any(item is not None for item in value.values())
    return value is not None and value is not False


def get_rope_regime(config: Any, length: int) -> tuple[bool, ...]:
    """Returns, for each RoPE configuration, whether LongRoPE uses its long factors at `length`.

    Raises `UntrackableError` once dynamic RoPE makes its frequencies depend on the length.
    """
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    # The parameters are either one dict, or a dict for each layer type.
    rope_configs = [value for value in rope.values() if isinstance(value, dict)] or [rope]
    regime = []
    for rope_config in rope_configs:
        rope_type = rope_config.get("rope_type", "")
        if "dynamic" in rope_type and length >= (limit := config.max_position_embeddings):
            raise UntrackableError(f"dynamic RoPE has reached max_position_embeddings={limit}")
        regime.append(
            rope_type == "longrope" and length > rope_config["original_max_position_embeddings"]
        )
    return tuple(regime)


def _parse_positions(positions: Any, shape: torch.Size) -> torch.Tensor:
    """Converts `position_ids` to `shape`, which is [rows, new columns]."""
    # Multimodal RoPE has several position axes. They are equal until the first image.
    if is_dense_cpu_tensor(positions) and positions.ndim == 3:
        if (positions != positions[0]).any():
            raise UntrackableError("position_ids differ between axes, as after an image")
        positions = positions[0]
    if not is_dense_cpu_tensor(positions) or positions.shape not in (shape, (1, shape[1])):
        raise UntrackableError("position_ids does not have the shape of input_ids")
    expanded: torch.Tensor = positions.expand(shape)
    return expanded


def _has_rope_deltas(model: PreTrainedModel, probe: ProbeResult) -> bool:
    """Returns whether the model holds a position offset from an earlier request with images."""
    modules = (model.get_submodule(name) for name in probe.stateful_module_names)
    deltas = [vars(module)["rope_deltas"] for module in modules]
    return any(delta is not None and delta.any() for delta in deltas)


def _parse_images(
    arguments: dict[str, Any], config: Any, probe: ProbeResult
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Returns the images, and the mask of their placeholder tokens."""
    ids = arguments["input_ids"]
    images: list[Any] = [
        getattr(encoder_output, "pooler_output", None)
        for encoder_output in arguments.get("mm_encoder_outputs", {}).values()
        if encoder_output is not None
    ]
    if "pixel_values" in arguments:
        images.append(arguments["pixel_values"])
    image_token_mask = torch.zeros_like(ids, dtype=torch.bool)
    if images:
        if (image_token_id := getattr(config, "image_token_id", None)) is not None:
            image_token_mask = ids == image_token_id
        are_marked = image_token_mask.any() and "token_type_ids" in arguments
        if not all(map(is_dense_cpu_tensor, images)) or not are_marked:
            raise UntrackableError(
                "the images are not dense CPU tensors whose tokens token_type_ids marks"
            )
    for name in arguments.keys() & TOKEN_TYPE_ARGUMENTS:
        is_redundant = name in probe.redundant_arguments
        if not is_redundant or not torch.equal(arguments[name].bool(), image_token_mask):
            raise UntrackableError(f"{name} does more than mark the tokens of images")
    return images, image_token_mask


def _count_output_columns(model: PreTrainedModel, arguments: dict[str, Any]) -> int | None:
    """Returns the value of `PassInputs.output_column_count`."""
    configs = (model.config, model.config.get_text_config(decoder=True))
    has_full_output = any(
        name in arguments or any(getattr(config, name, None) is True for config in configs)
        for name in _FULL_OUTPUT_ARGUMENTS
    )
    logits_to_keep = arguments.get("logits_to_keep")
    if isinstance(logits_to_keep, int) and logits_to_keep > 0 and not has_full_output:
        return logits_to_keep
    return None


def parse_inputs(
    model: PreTrainedModel, arguments: dict[str, Any], past_column_count: int, probe: ProbeResult
) -> PassInputs:
    """Parses the arguments of a pass that follows `past_column_count` cached columns.

    Raises `UntrackableError` if token IDs, positions and images do not determine its K and V.
    """
    set_arguments = {name: value for name, value in arguments.items() if _is_set(value)}
    if unknown_names := set_arguments.keys() - _KNOWN_ARGUMENTS:
        raise UntrackableError(
            f"a forward pass has the arguments {', '.join(sorted(unknown_names))}"
        )
    if probe.has_bidirectional_prompt:
        raise UntrackableError("this model's attention over a prompt is bidirectional")
    ids = set_arguments.get("input_ids")
    if ids is None or not is_dense_cpu_tensor(ids) or ids.ndim != 2 or ids.numel() == 0:
        raise UntrackableError("input_ids is not a 2D tensor on the CPU")
    mask_shape = (len(ids), past_column_count + ids.shape[1])
    full_mask = set_arguments.get("attention_mask", torch.ones(mask_shape, dtype=torch.bool))
    if not is_dense_cpu_tensor(full_mask) or full_mask.shape != mask_shape:
        raise UntrackableError("attention_mask is not a 2D tensor over all columns")
    full_mask = full_mask.bool()
    non_padding_mask = full_mask[:, past_column_count:]

    has_position_ids = "position_ids" in set_arguments
    if not has_position_ids and past_column_count > 0 and _has_rope_deltas(model, probe):
        raise UntrackableError("position_ids is omitted while the model has nonzero rope_deltas")
    column_indices = torch.arange(past_column_count, mask_shape[1])[None]
    positions = _parse_positions(set_arguments.get("position_ids", column_indices), ids.shape)
    token_indices = full_mask.cumsum(1)[:, past_column_count:] - 1  # They exclude padding.
    are_positions_consecutive = not ((positions != token_indices) & non_padding_mask).any()
    has_implicit_positions = not has_position_ids and not (
        are_positions_consecutive and "position_ids" in probe.redundant_arguments
    )
    text_config = model.config.get_text_config(decoder=True)
    unshareable_reason = None
    if has_implicit_positions:
        unshareable_reason = "position_ids is omitted, and this model or a padded batch needs it"
    elif not are_positions_consecutive:
        unshareable_reason = "position_ids does not count each row's tokens from 0"
    elif getattr(text_config, "attn_temperature_tuning", False) and not full_mask.all():
        unshareable_reason = "Llama 4 scales queries by column index, which includes padding"

    images, image_token_mask = _parse_images(set_arguments, model.config, probe)
    rope_regime = get_rope_regime(model.config, int(positions.max()) + 1)
    return PassInputs(
        arguments=arguments,
        ids=ids,
        positions=positions,
        non_padding_mask=non_padding_mask,
        image_token_mask=image_token_mask,
        images=images,
        position_encoding=PositionEncoding(rope_regime, has_implicit_positions),
        output_column_count=(
            _count_output_columns(model, set_arguments) if probe.has_logits_to_keep else None
        ),
        unshareable_reason=unshareable_reason,
    )
