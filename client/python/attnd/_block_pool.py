"""Block pools: KV cache memory whose block tables the caller manages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from attnd import _arguments, _arrays, _native
from attnd._arrays import STEP_AXES, Array, export_input
from attnd._errors import invalid_argument_error
from attnd._layer import Layer

_INT32 = np.dtype(np.int32)


class BatchPlan:
    """The block tables of one forward pass and layer group, from `BlockPool.plan_batch`.

    Attributes:
        kernel_seconds: The total time that the kernels have spent on this plan's steps.
    """

    def __init__(self, native: _native.BatchPlan, v_dims: dict[int, int]) -> None:
        self._native = native
        self._v_dims = v_dims
        self.kernel_seconds = 0.0

    def run_layer(
        self,
        layer: int,
        q: Array,
        k: Array = None,
        v: Array = None,
        *,
        out: Array = None,
        sinks: Any = None,
        q_rope: Array = None,
        k_rope: Array = None,
        return_lse: bool = False,
    ) -> Array:
        """Stores the `k` and `v` of every row, and then computes causal attention for `q`.

        The rows' tokens are concatenated on the first axis of each tensor.

        Args:
            layer: The index of a layer in the plan's group.
            q: `[tokens, q_heads, qk_dim]`, or None to store without attending.
            k: `[tokens, kv_heads, qk_dim]`, or None to attend without storing.
            v: `[tokens, kv_heads, v_dim]`. Omit it without `k`, or if the layer has `v_from_k`.
            out: The array to write the output to.
            sinks: An attention sink for each query head, for a layer with `sinks_per_step`.
            q_rope: The trailing values of each head, if `q` has only the leading values.
            k_rope: The same for `k`.
            return_lse: Whether to also return the log-sum-exp of each query's scores.

        Returns:
            The output, `[tokens, q_heads, v_dim]`, or `(out, lse)` with `return_lse`. None if `q`
            is None.

        Raises:
            Error: INVALID_ARGUMENT for an invalid block ID, shape, type or value, or NOT_FOUND if
                the pool is lost.
        """
        if (v_dim := self._v_dims.get(layer)) is None:
            layer = _arguments.to_int("layer", layer)
            raise invalid_argument_error(
                f"layer is {layer}; expected one of the plan's group, {list(self._v_dims)!s:.200}"
            )
        # This runs for every layer of every token, so the extension validates the common case.
        is_basic_step = sinks is None and q_rope is None and k_rope is None and not return_lse
        if is_basic_step and (tensors := _arrays.export_unchecked(q, k, v, out)):
            kernel_seconds = self._native.try_run_layer(layer, *tensors)
            if kernel_seconds is not None:
                self.kernel_seconds += kernel_seconds
                return out

        exported_q = output = None
        if q is not None:
            exported_q = export_input("q", q, STEP_AXES)
            output = _arrays.Output(q, v_dim, out, None, return_lse)
        elif out is not None or return_lse:
            raise invalid_argument_error("q is missing; out and return_lse require it")
        self.kernel_seconds += self._native.run_layer(
            layer,
            exported_q,
            None if k is None else export_input("k", k, STEP_AXES),
            None if v is None else export_input("v", v, STEP_AXES),
            None if q_rope is None else export_input("q_rope", q_rope, STEP_AXES),
            None if k_rope is None else export_input("k_rope", k_rope, STEP_AXES),
            None if output is None else output.native,
            () if sinks is None else _arguments.to_float_list("sinks", sinks),
        )
        return None if output is None else output.get_result()


class BlockPool:
    """A fixed number of KV cache blocks, from `Model.reserve_block_pool`.

    Dropping the last reference to the pool and its plans, or leaving a `with` block, releases it. A
    call on a lost pool raises `Error` with code NOT_FOUND.

    Attributes:
        block_count: The number of blocks. Block IDs are 0 to `block_count - 1`.
        block_tokens: The number of tokens in a block, or a tuple with that of each layer group.
        block_bytes: The cache memory that one block occupies.
    """

    def __init__(
        self,
        native: _native.BlockPool,
        layers: tuple[Layer, ...],
        groups: list[_native.BlockGroup],
        has_size_per_group: bool,
    ) -> None:
        self._native = native
        self._v_dims_by_group = [
            {index: layers[index].v_dim or layers[index].qk_dim for index in group.layers}
            for group in groups
        ]
        sizes = tuple(group.block_tokens for group in groups)
        self.block_count = native.block_count
        self.block_tokens: int | tuple[int, ...] = sizes if has_size_per_group else sizes[0]
        self.block_bytes = native.block_bytes

    def plan_batch(
        self, block_tables: Any, context_lengths: Any, query_counts: Any, group: int = 0
    ) -> BatchPlan:
        """Copies the tables of one forward pass, for the layers of one group.

        It does not call the server, which checks the block IDs in the plan's first step. The first
        three arguments are integer arrays, CPU tensors or lists.

        Args:
            block_tables: `[rows, blocks]`. Position `p` of row `r` is in the block
                `block_tables[r, p // block_tokens]`. Entries past a row's context are ignored.
            context_lengths: `[rows]`, each row's number of tokens, including the new ones.
            query_counts: `[rows]`, each row's number of new tokens.
            group: The index of the layer group.
        """
        tables = _to_int32_array("block_tables", block_tables, ("rows", "blocks"))
        lengths = _to_int32_array("context_lengths", context_lengths, ("rows",))
        counts = _to_int32_array("query_counts", query_counts, ("rows",))
        if len(tables) != len(lengths):
            raise invalid_argument_error(
                f"block_tables has {len(tables)} rows; expected {len(lengths)}, as in "
                "context_lengths"
            )
        group = _arguments.to_int("group", group)
        native = self._native.plan_batch(tables, lengths, counts, group)
        return BatchPlan(native, self._v_dims_by_group[group])

    def copy_slots(self, source_slots: Any, destination_slots: Any, group: int = 0) -> None:
        """Copies tokens' K and V in every layer of a group.

        A slot is `block * block_tokens + offset`. The destinations must be distinct, and none may
        also be a source.
        """
        self._native.copy_slots(
            _arguments.to_int_list("source_slots", source_slots),
            _arguments.to_int_list("destination_slots", destination_slots),
            _arguments.to_int("group", group),
        )

    def release(self) -> None:
        """Frees the pool. If the server is unreachable, the client retries in the background."""
        self._native.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        # An unresponsive server may have caused the exception, which must not wait for a reply.
        if exception_type is None:
            self.release()
        else:
            self._native.release_in_background()


def make_block_groups(
    block_tokens: Any, layer_groups: Any, layer_count: int
) -> list[_native.BlockGroup]:
    """Converts the arguments of `Model.reserve_block_pool`. The server validates the values."""
    if layer_groups is None:
        layer_groups = [range(layer_count)]
    if not isinstance(layer_groups, Iterable):
        raise invalid_argument_error(
            f"layer_groups is {layer_groups!r:.80}; expected lists of layer indices"
        )
    layer_lists = [_arguments.to_int_list("a layer group", group) for group in layer_groups]
    if not layer_lists or not all(layer_lists):
        raise invalid_argument_error(
            f"layer_groups is {layer_lists!r:.80}; expected non-empty lists of layer indices"
        )
    sizes = block_tokens if np.ndim(block_tokens) else [block_tokens] * len(layer_lists)
    sizes = _arguments.to_int_list("block_tokens", sizes)
    if len(sizes) != len(layer_lists):
        raise invalid_argument_error(
            f"block_tokens has {len(sizes)} values; expected one for each of {len(layer_lists)} "
            "layer groups, or a single integer"
        )
    return [_native.BlockGroup(*group) for group in zip(layer_lists, sizes, strict=True)]


def _to_int32_array(name: str, values: Any, axes: tuple[str, ...]) -> NDArray[np.int32]:
    """Returns a contiguous array, which shares memory with `values` if possible."""
    try:
        array = np.asarray(values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise invalid_argument_error(
            f"{name} is not a rectangular array in host memory: {error}"
        ) from None
    if array.ndim != len(axes):
        raise invalid_argument_error(
            f"{name} has shape {list(array.shape)}; expected [{', '.join(axes)}]"
        )
    if array.dtype == _INT32 and array.flags.c_contiguous and array.flags.aligned:
        return array
    if array.dtype != _INT32 and array.size:
        if array.dtype.kind not in "iu":
            raise invalid_argument_error(f"{name} has type {array.dtype}; expected integers")
        if array.min() < -(2**31) or array.max() >= 2**31:
            raise invalid_argument_error(
                f"{name} has values from {array.min()} to {array.max()}; expected 32-bit integers"
            )
    return array.astype(np.int32, order="C")
