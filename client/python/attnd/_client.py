"""A connection to a server: model management, shared memory and stateless attention."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from attnd import _arguments, _arrays, _native
from attnd._arrays import BATCH_AXES, Array
from attnd._errors import invalid_argument_error
from attnd._layer import Layer, to_native_layer
from attnd._model import Model


@dataclasses.dataclass(frozen=True)
class ServerInfo:
    """A server's configuration and current usage, from `Client.info`.

    Attributes:
        version: The version of attnd.
        backend: The compute backend, such as "cpu" or "vulkan".
        device: The name of the processor or GPU.
        kernels: The instruction set or the shaders in use, such as "avx512_bf16".
        threads: The number of compute threads.
        page_tokens: The number of tokens in a page of the KV cache.
        lease: The seconds after which a sequence expires if no call uses or renews it.
        cache_bytes: The capacity of the KV cache.
        free_bytes: The part of that capacity that is available.
        used_pages: The number of pages in use.
        free_pages: The number of available pages, in the largest page size of any model.
        models: The number of models.
        sequences: The number of open sequences.
    """

    version: str
    backend: str
    device: str
    kernels: str
    threads: int
    page_tokens: int
    lease: float
    cache_bytes: int
    free_bytes: int
    used_pages: int
    free_pages: int
    models: int
    sequences: int


class Client:
    """A thread-safe connection to a server, from `connect`, or an engine from `start_engine`.

    The connection stays open while the client, or any model or sequence created through it, exists.
    """

    def __init__(self, native: _native.Client) -> None:
        self._native = native

    def info(self) -> ServerInfo:
        """Queries the server's configuration and current usage."""
        return ServerInfo(**_arguments.read_fields(self._native.get_info(), ServerInfo))

    @property
    def shares_memory(self) -> bool:
        """Whether calls go through shared memory instead of gRPC."""
        return self._native.shares_memory()

    def empty(self, shape: Iterable[int], dtype: Any) -> Array:
        """Allocates an uninitialized array that a local server can access with no copy.

        If `shares_memory` is false, the array is in ordinary memory.

        Args:
            shape: The size of each axis.
            dtype: f32, f16, bf16 or bool, as a name or a NumPy or PyTorch dtype.

        Returns:
            A PyTorch tensor if `dtype` is a PyTorch dtype, and otherwise a NumPy array.
        """
        sizes = _arguments.to_int_list("shape", shape)
        return _arrays.create_empty(self._native.allocate, sizes, dtype)

    def create_model(
        self,
        name: str,
        layers: Iterable[Layer],
        kv_type: Any = "bf16",
        *,
        fingerprint: str = "",
        rewind: int = 64,
    ) -> Model:
        """Creates a model on the server. It also succeeds if an identical model exists.

        Args:
            name: The model's name on the server.
            layers: The attention layers, in order.
            kv_type: The cache type: f32, f16, bf16, int8, fp8 or int4, as a name or a dtype.
            fingerprint: Identifies the weights. Only a model with a fingerprint uses the prefix
                cache.
            rewind: Layers with a window or chunks free old pages, but keep enough to roll back the
                last forward pass and this many tokens before it.

        Raises:
            Error: ALREADY_EXISTS if a different model has this name, or INVALID_ARGUMENT.
        """
        spec = _native.ModelSpec()
        spec.name = name
        spec.layers = [to_native_layer(layer) for layer in layers]
        spec.kv_type = _arguments.get_type_name(kv_type)
        spec.fingerprint = fingerprint
        spec.rewind = rewind
        return Model(self._native.create_model(spec))

    def get_model(self, name: str) -> Model:
        """Returns an existing model. Raises `Error` with code NOT_FOUND if there is none."""
        return Model(self._native.get_model(name))

    def delete_model(self, name: str) -> None:
        """Deletes a model. Raises `Error` if the model still has sequences or block pools."""
        self._native.delete_model(name)

    def attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        causal: bool = False,
        window: tuple[int, int] = (-1, -1),
        mask: Array = None,
        q_lengths: Any = None,
        kv_lengths: Any = None,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        sinks: Any = None,
        out: Array = None,
        out_type: Any = None,
        return_lse: bool = False,
    ) -> Array:
        """Computes stateless attention, with no model and no KV cache.

        In each batch row, the last query has the position of the last key.

        Args:
            q: `[batch, queries, q_heads, qk_dim]`.
            k: `[batch, keys, kv_heads, qk_dim]`. A batch size of 1 applies to every row.
            v: `[batch, keys, kv_heads, v_dim]`. A batch size of 1 applies to every row.
            causal: Whether to mask the keys after each query's position.
            window: How many positions a query attends to on its left and on its right. -1 means no
                limit.
            mask: An array that broadcasts to `[batch, q_heads, queries, keys]`. False masks a key,
                and floats are added to the scores.
            q_lengths: The number of queries in each row, if rows are padded on the right.
            kv_lengths: The number of keys in each row, if rows are padded on the right.
            scale, softcap, alibi_slopes, sinks: See `Layer`.
            out: The array to write the output to.
            out_type: The output's type. Default: the type of `q`.
            return_lse: Whether to also return the log-sum-exp of each query's scores.

        Returns:
            The output, `[batch, queries, q_heads, v_dim]`, from the same library as `q`. With
            `return_lse`, `(out, lse)`, where `lse` is `[batch, queries, q_heads]` in f32.

        Raises:
            Error: INVALID_ARGUMENT for an invalid shape, type or value.
        """
        args = _native.AttentionArgs()
        args.q = _arrays.export_input("q", q, BATCH_AXES)
        batch_size, query_count, q_heads, _ = q.shape
        args.k = _export_kv("k", k, batch_size)
        args.v = _export_kv("v", v, batch_size)
        if mask is not None:
            args.mask = _export_mask(mask, (batch_size, q_heads, query_count, k.shape[1]))
        if len(bounds := _arguments.to_int_list("window", window) or [-1, -1]) != 2:
            raise invalid_argument_error(f"window is {window}; expected (left, right)")
        args.window_left, args.window_right = bounds
        output = _arrays.Output(q, v.shape[3], out, out_type, return_lse)
        args.output = output.native
        args.causal = bool(causal)
        if q_lengths is not None:
            args.q_lengths = _arguments.to_int_list("q_lengths", q_lengths)
        if kv_lengths is not None:
            args.kv_lengths = _arguments.to_int_list("kv_lengths", kv_lengths)
        args.scale = scale
        args.softcap = softcap
        if alibi_slopes is not None:
            args.alibi_slopes = _arguments.to_float_list("alibi_slopes", alibi_slopes)
        if sinks is not None:
            args.sinks = _arguments.to_float_list("sinks", sinks)
        self._native.run_attention(args)
        return output.get_result()


def _export_kv(name: str, array: Array, batch_size: int) -> Any:
    """Exports K or V. If it is broadcast over the batch, only one row is sent."""
    _arrays.check_array(name, array)
    return _arrays.export_input(name, _arrays.undo_broadcast(array, (batch_size,)), BATCH_AXES)


def _export_mask(mask: Array, shape: tuple[int, int, int, int]) -> Any:
    """Exports a mask that broadcasts to `shape`, which is [batch, q_heads, queries, keys].

    The result is [batch, queries, q_heads, keys]. Of the first three axes, those that are
    broadcast have size 1, so that their values are sent once.
    """
    _arrays.check_array("mask", mask)
    try:
        broadcast_mask = _arrays.broadcast_to(mask, shape)
    except (RuntimeError, ValueError):
        raise invalid_argument_error(
            f"mask has shape {list(mask.shape)}; expected one that broadcasts to {list(shape)}, "
            "as [batch, q_heads, queries, keys]"
        ) from None
    compact_mask = _arrays.undo_broadcast(broadcast_mask, shape[:3])
    return _arrays.export_input("mask", compact_mask.swapaxes(1, 2), BATCH_AXES)
