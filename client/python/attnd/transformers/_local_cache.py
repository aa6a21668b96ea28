"""Uploads the K and V that a local cache already holds, such as prefix tuning's virtual tokens."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

from attnd import Model, Sequence
from attnd._errors import invalid_argument_error
from attnd.transformers._unsupported import UnsupportedFeatureError

# Maps the index of each layer that stores K and V to those tensors, [batch, heads, columns, dim].
LocalTensors: TypeAlias = dict[int, tuple[torch.Tensor, torch.Tensor]]


def read_local_cache(cache: Any, model: Model) -> LocalTensors:
    """Returns the tensors of a non-empty `DynamicCache`, after checking them against `model`."""
    column_count = cache.get_seq_length()
    tensors = {}
    for index, layer in enumerate(model.layers):
        if layer.kv_from_layer is not None:
            continue
        if cache.get_seq_length(index) != column_count:
            raise UnsupportedFeatureError(
                f"a cache with {column_count} tokens in layer 0 and {cache.get_seq_length(index)} "
                f"in layer {index}, as when prefix tuning skips a layer"
            )
        k, v = cache.layers[index].keys, cache.layers[index].values
        if k.shape[2] != column_count:
            raise UnsupportedFeatureError(
                f"a cache, filled before attach() or by prefix tuning, whose window has dropped "
                f"{column_count - k.shape[2]} of {column_count} tokens in layer {index}"
            )
        v_dim = layer.v_dim or layer.qk_dim
        # An MLA layer caches the latent as its keys, and K's rotary part as its values.
        dims = (v_dim, layer.qk_dim - v_dim) if layer.v_from_k else (layer.qk_dim, v_dim)
        expected = [[len(k), layer.kv_heads, column_count, dim] for dim in dims]
        if (actual := [list(k.shape), list(v.shape)]) != expected:
            raise invalid_argument_error(
                f"layer {index} of the cache has K and V of shapes {actual}; expected {expected}"
            )
        tensors[index] = k, v
    return tensors


def upload_local_cache(
    tensors: LocalTensors, non_padding_mask: torch.Tensor, model: Model, sequences: list[Sequence]
) -> None:
    """Appends each row's non-padding tokens to its sequence, in every layer."""
    token_counts = non_padding_mask.sum(1).tolist()
    non_empty_sequences = [
        sequence for sequence, count in zip(sequences, token_counts, strict=True) if count
    ]
    for index, layer in enumerate(model.layers):
        if layer.kv_from_layer is None:
            k, v = (tensor.detach().transpose(1, 2)[non_padding_mask] for tensor in tensors[index])
            kv_arguments = ((k, v),) if layer.v_from_k else (k, v)
            model.append(index, sequences, *kv_arguments, counts=token_counts)
        else:
            # A query advances a layer that shares a cache to the length of its source layer.
            dummy_q = torch.zeros(len(non_empty_sequences), layer.q_heads, layer.qk_dim)
            model.query(index, non_empty_sequences, dummy_q)
