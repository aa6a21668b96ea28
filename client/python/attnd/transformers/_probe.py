"""Discovers a model's attention layers by recording short forward passes, with no server."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from attnd import Layer
from attnd.transformers._attention_call import AttentionCall
from attnd.transformers._attention_interface import use_attention_handler
from attnd.transformers._unsupported import UnsupportedFeatureError

# transformers gives the type "dummy" to a layer that stores no K and V.
_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "dummy"}
TOKEN_TYPE_ARGUMENTS = ("token_type_ids", "mm_token_type_ids")


def _get_cache_layer_configs(model: PreTrainedModel) -> tuple[list[str], list[dict[str, Any]]]:
    """Returns the types and settings of the cache layers that transformers would create."""
    return get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))


def check_config(model: PreTrainedModel) -> None:
    """Raises `UnsupportedFeatureError` for the features that a probe pass cannot detect."""
    if model.config.is_encoder_decoder:
        raise UnsupportedFeatureError("an encoder and cross-attention")
    if "input_ids" not in inspect.signature(type(model).forward).parameters:
        raise UnsupportedFeatureError("no input_ids argument")
    if not isinstance(model.get_decoder(), PreTrainedModel):
        raise UnsupportedFeatureError("no decoder that transformers' get_decoder() finds")
    if not model._can_set_attn_implementation():
        raise UnsupportedFeatureError(
            "attention code that bypasses transformers' attention interface"
        )
    layer_types, _ = _get_cache_layer_configs(model)
    if unsupported_types := set(layer_types) - _SUPPORTED_LAYER_TYPES:
        raise UnsupportedFeatureError(f"layers of type {', '.join(sorted(unsupported_types))}")


class ProbeCache(DynamicCache):
    """The cache and attention handler of a probe pass. It records each layer's definition.

    It checks that each layer attends once, in order, and to exactly the K and V that this layer or
    an earlier one passed to the cache.
    """

    def __init__(self) -> None:
        super().__init__()
        self.recorded_layers: list[Layer] = []
        self.has_spans = False
        self.has_written_rope_deltas = False
        self._kv_by_layer: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx != len(self.recorded_layers) or layer_idx in self._kv_by_layer:
            raise UnsupportedFeatureError("layers that do not each attend once, in order")
        self._kv_by_layer[layer_idx] = (key_states, value_states)
        return key_states, value_states

    def record_attention(self, call: AttentionCall) -> torch.Tensor:
        """Records the next layer, and returns zeros as its output."""
        layer_index = len(self.recorded_layers)
        source_indices = [
            index for index, (k, v) in self._kv_by_layer.items() if k is call.k and v is call.v
        ]
        uses_own_kv = source_indices == [layer_index]
        if not source_indices or (layer_index in self._kv_by_layer and not uses_own_kv):
            raise UnsupportedFeatureError(
                "keys and values other than its own cache's, or an earlier layer's"
            )
        kv_from_layer = None if uses_own_kv else source_indices[0]
        self.recorded_layers.append(dataclasses.replace(call.layer, kv_from_layer=kv_from_layer))
        self.has_spans |= call.mask.attends_to_next is not None
        batch_size, head_count, token_count, _ = call.q.shape
        return call.q.new_zeros(batch_size, token_count, head_count, call.layer.v_dim or 0)

    def is_equivalent(self, other: ProbeCache) -> bool:
        """Returns whether both passes had the same spans, K, V and effect on the model's state."""
        return (
            self.has_spans == other.has_spans
            and self.has_written_rope_deltas == other.has_written_rope_deltas
            and all(
                torch.equal(tensor, other_tensor)
                for tensor, other_tensor in zip(self.list_kv(), other.list_kv(), strict=True)
            )
        )

    def list_kv(self) -> list[torch.Tensor]:
        return [tensor for kv in self._kv_by_layer.values() for tensor in kv]


@dataclasses.dataclass(frozen=True)
class ProbeResult:
    """What the probe passes found out about a model."""

    layers: list[Layer]
    kv_dtypes: frozenset[torch.dtype]
    # The arguments for which omission equals the trivial value: positions that count from 0, or
    # token types of 0.
    redundant_arguments: frozenset[str]
    has_bidirectional_prompt: bool
    has_logits_to_keep: bool
    # The modules that keep `rope_deltas`, a position offset after images, between requests.
    stateful_module_names: list[str]


def _run_probe_pass(
    model: PreTrainedModel, stateful_module_names: list[str], arguments: dict[str, torch.Tensor]
) -> ProbeCache:
    """Runs one pass in evaluation mode, and then restores the model's mode and state."""
    probe = ProbeCache()
    training_modules = [module for module in model.modules() if module.training]
    states = [vars(model.get_submodule(name)) for name in stateful_module_names]
    saved_deltas = [state["rope_deltas"] for state in states]
    model.eval()
    try:
        with (
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            use_attention_handler(probe.record_attention),
        ):
            model(**arguments, cache=probe, use_cache=True)
    finally:
        for module in training_modules:
            module.training = True
        for state, saved_delta in zip(states, saved_deltas, strict=True):
            probe.has_written_rope_deltas |= state["rope_deltas"] is not saved_delta
            state["rope_deltas"] = saved_delta
    return probe


def probe_model(model: PreTrainedModel) -> ProbeResult:
    """Runs up to four passes of three tokens. The model must use the "attnd" implementation."""
    stateful_module_names = [
        name for name, module in model.named_modules() if "rope_deltas" in vars(module)
    ]
    # The IDs are distinct, because a padding token may have a zero embedding that hides a change.
    ids = torch.arange(1, 4, device=model.device)[None]
    try:
        probe = _run_probe_pass(model, stateful_module_names, {"input_ids": ids})
    except UnsupportedFeatureError:
        raise
    except Exception as error:
        feature = f"custom attention code, which failed with {error!r}"
        raise UnsupportedFeatureError(feature) from error
    _check_layers_match_config(model, probe.recorded_layers)

    parameters = inspect.signature(type(model).forward).parameters
    trivial_values = dict.fromkeys(TOKEN_TYPE_ARGUMENTS, torch.zeros_like(ids))
    trivial_values["position_ids"] = ids - 1
    redundant_arguments = set()
    for name in trivial_values.keys() & parameters.keys():
        with contextlib.suppress(Exception):  # An argument that the model rejects is not redundant.
            arguments = {"input_ids": ids, name: trivial_values[name]}
            if probe.is_equivalent(_run_probe_pass(model, stateful_module_names, arguments)):
                redundant_arguments.add(name)
    return ProbeResult(
        layers=probe.recorded_layers,
        kv_dtypes=frozenset(tensor.dtype for tensor in probe.list_kv()),
        redundant_arguments=frozenset(redundant_arguments),
        has_bidirectional_prompt=probe.has_spans,
        has_logits_to_keep="logits_to_keep" in parameters and model.can_generate(),
        stateful_module_names=stateful_module_names,
    )


def _check_layers_match_config(model: PreTrainedModel, layers: list[Layer]) -> None:
    # Each item is (window or chunk size, whether it is chunked), or None if it stores no K and V.
    expected = [
        None
        if layer_type == "dummy"
        else (settings.get("sliding_window"), layer_type == "chunked_attention")
        for layer_type, settings in zip(*_get_cache_layer_configs(model), strict=True)
    ]
    actual = [
        (layer.window or layer.chunk, layer.chunk is not None)
        if layer.kv_from_layer is None
        else None
        for layer in layers
    ]
    if actual != expected:
        raise UnsupportedFeatureError(
            "masks and a config that disagree on its layers or their windows"
        )
