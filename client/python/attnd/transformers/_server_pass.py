"""Sends the attention calls of one forward pass to the server."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from attnd import Layer
from attnd._model import StepOptions
from attnd.transformers._attention_call import AttentionCall
from attnd.transformers._attention_interface import RaiseOnBackward
from attnd.transformers._cache import BatchCache
from attnd.transformers._server_model import ServerModel
from attnd.transformers._unsupported import UnsupportedFeatureError


class ServerPass:
    """One forward pass of a batch. Call `run_attention` for each layer in order, then `commit`."""

    def __init__(self, batch_cache: BatchCache, server_model: ServerModel) -> None:
        self._batch_cache = batch_cache
        self._server_model = server_model
        self._layers = server_model.probe.layers
        self._local_tensors = batch_cache.local_tensors
        self._layer_index = 0
        # The first layer's call sets these three.
        self._non_padding_mask = torch.empty(0)  # [batch, new columns]
        self._token_counts: list[int] = []
        self._has_padding = False

    def run_attention(self, call: AttentionCall) -> torch.Tensor:
        """Runs the next layer's step, and returns its output, [batch, tokens, heads, dim]."""
        layer = self._match_probed_layer(call)
        batch_size, _, column_count, _ = call.k.shape
        self._server_model.check_kv_dtype(call.k.dtype)
        self._server_model.check_kv_dtype(call.v.dtype)
        if self._layer_index == 0:
            self._non_padding_mask = self._batch_cache.begin_pass(
                batch_size, column_count, call.mask.non_padding_mask
            )
            self._token_counts = self._non_padding_mask.sum(1).tolist()
            self._has_padding = sum(self._token_counts) < batch_size * column_count
        if call.q.shape[2] == column_count:
            out = self._run_step(layer, call)
        else:
            out = self._query_last_columns(layer, call)
        # In prefix tuning, only the K and V in the local cache require gradients.
        local_kv = self._local_tensors.get(self._layer_index, ())
        if any(tensor.requires_grad for tensor in local_kv):
            out = RaiseOnBackward.apply(out, *local_kv)
        self._layer_index += 1
        return out

    def commit(self) -> None:
        """Adds the new columns to the cache, after checking that every layer has run."""
        if self._layer_index != len(self._layers):
            raise UnsupportedFeatureError(
                f"a pass through {self._layer_index} of its {len(self._layers)} layers"
            )
        self._batch_cache.end_pass(self._non_padding_mask)

    def _match_probed_layer(self, call: AttentionCall) -> Layer:
        """Returns the next layer as the probe recorded it. Raises if `call` differs from it."""
        if self._layer_index < len(self._layers):
            expected = self._layers[self._layer_index]
            if call.layer == expected:
                return expected
            # A call shows neither KV sharing nor a window that the context does not exceed yet.
            window = call.layer.window
            if not window:
                window = expected.window if expected.window == call.mask.inactive_window else None
            kv_from_layer = expected.kv_from_layer
            if expected == dataclasses.replace(
                call.layer, kv_from_layer=kv_from_layer, window=window
            ):
                return expected
        raise UnsupportedFeatureError(
            f"attention that has changed since attach(), in layer {self._layer_index}"
        )

    def _pack_tokens(self, tensor: torch.Tensor) -> torch.Tensor:
        """Converts [batch, heads, columns, dim] to [tokens, heads, dim], without padding."""
        token_major = tensor.transpose(1, 2)
        if self._has_padding:
            return token_major[self._non_padding_mask]
        return token_major.flatten(0, 1)

    def _query_last_columns(self, layer: Layer, call: AttentionCall) -> torch.Tensor:
        """Handles a call that has queries for only the last of the new columns."""
        batch_size, head_count, query_count, _ = call.q.shape
        has_spans = call.mask.attends_to_next is not None
        has_padded_queries = not self._non_padding_mask[:, -query_count:].all()
        if layer.kv_from_layer is None or has_spans or has_padded_queries:
            # Add zero queries for the other columns, which makes this an ordinary step.
            q = torch.nn.functional.pad(call.q, (0, 0, call.k.shape[2] - query_count, 0))
            return self._run_step(layer, dataclasses.replace(call, q=q))[:, -query_count:]
        q = call.q.transpose(1, 2).flatten(0, 1)
        out: torch.Tensor = self._batch_cache.model.query(
            self._layer_index, self._batch_cache.sequences, q, counts=[query_count] * batch_size
        )
        return out.view(batch_size, query_count, head_count, -1)

    def _run_step(self, layer: Layer, call: AttentionCall) -> torch.Tensor:
        batch_size, _, column_count, _ = call.q.shape
        kv_arguments: tuple[Any, ...] = ()
        if layer.kv_from_layer is None:
            k, v = self._pack_tokens(call.k), self._pack_tokens(call.v)
            # For MLA, these are the latent and the rotary part of K.
            kv_arguments = ((k, v),) if layer.v_from_k else (k, v)
        options: StepOptions = {"counts": self._token_counts}
        if spans := call.mask.get_spans(self._non_padding_mask):
            options["spans"] = spans
        model, sequences = self._batch_cache.model, self._batch_cache.sequences
        run_step = model.decode if column_count == 1 else model.prefill
        out: torch.Tensor = run_step(
            self._layer_index, sequences, self._pack_tokens(call.q), *kv_arguments, **options
        )
        if not self._has_padding:
            return out.view(batch_size, column_count, *out.shape[1:])
        padded_out = out.new_zeros(batch_size, column_count, *out.shape[1:])
        padded_out[self._non_padding_mask] = out
        return padded_out
