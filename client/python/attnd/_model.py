"""A model on the server: it opens sequences, and runs attention steps on them."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import numpy as np

from attnd import _arguments, _arrays, _native
from attnd._arrays import STEP_AXES, Array
from attnd._block_pool import BlockPool, make_block_groups
from attnd._errors import invalid_argument_error
from attnd._layer import from_native_layer
from attnd._pending import Pending
from attnd._sequence import Sequence

Sequences: TypeAlias = Sequence | Iterable[Sequence]
_Operation: TypeAlias = Literal["prefill", "decode", "query"]

# The step options that have a value for each sequence.
_LAYOUT_OPTIONS = ("parents", "spans", "query_positions", "key_offset")


class StepOptions(TypedDict, total=False):
    """The keyword arguments of a step. `Model.prefill` describes them."""

    counts: Any
    out: Array
    out_type: Any
    return_lse: bool
    sinks: Any
    omit_sink: bool
    wait: bool
    parents: Any
    spans: Any
    query_positions: Any
    key_offset: Any


class Model:
    """A model on the server, from `Client.create_model` or `Client.get_model`.

    A step is one layer's call of `prefill`, `decode`, `append` or `query`. A forward pass is a step
    for each layer. If the server restarts, the next call that needs the model creates it again.

    Attributes:
        name: The model's name on the server.
        layers: A tuple with each `Layer`.
        kv_type: The name of the cache type, such as "bf16".
    """

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        spec = native.spec
        self.name = spec.name
        self.layers = tuple(from_native_layer(layer) for layer in spec.layers)
        self.kv_type = spec.kv_type

    def open_sequence(self, tokens: Any = None, salt: str | bytes = "") -> Sequence:
        """Creates a sequence, which is empty unless the prefix cache holds a prefix of `tokens`.

        `length()` of the result is the number of cached tokens. The last token is never among
        them, so that the caller has a token to compute logits from.

        Args:
            tokens: The prompt's token IDs, as a list, an array or a tensor.
            salt: Identifies everything else that K and V depend on, such as a LoRA adapter or
                images. Sequences share a prefix only if their salts are equal.
        """
        return Sequence(self._native.open_sequence(*_convert_prefix(tokens, salt)))

    def match_prefix(self, tokens: Any, salt: str | bytes = "") -> int:
        """Returns the number of cached tokens that `open_sequence` would start with now."""
        return self._native.match_prefix(*_convert_prefix(tokens, salt))

    def pin_prefix(self, tokens: Any, salt: str | bytes = "") -> int:
        """Protects the cached prefix of `tokens` from eviction, and returns its length.

        The pin lasts until this client unpins it or exits, or the server restarts.
        """
        return self._native.pin_prefix(*_convert_prefix(tokens, salt))

    def unpin_prefix(self, tokens: Any, salt: str | bytes = "") -> int:
        """Undoes `pin_prefix`, and returns the number of tokens that were pinned."""
        return self._native.unpin_prefix(*_convert_prefix(tokens, salt))

    def adopt(self, handle: str) -> Sequence:
        """Returns the existing sequence that has this `Sequence.handle`, in its current state.

        Raises:
            Error: NOT_FOUND if the sequence does not exist.
        """
        return Sequence(self._native.adopt(handle))

    def copy_sequence(self, source: Sequence) -> Sequence:
        """Creates a sequence with the K, V and token IDs of `source`.

        To move a sequence to another server, copy it and then release the source.

        Args:
            source: A sequence of an identical model on any server, between two forward passes.
        """
        if not isinstance(source, Sequence):
            raise invalid_argument_error(
                f"source is a {type(source).__name__}; expected a Sequence"
            )
        return Sequence(self._native.copy_sequence(source._native))

    def free_tokens(self) -> int:
        """Returns how many tokens a new sequence could append now in one forward pass."""
        return self._native.free_tokens()

    def free_context_tokens(self) -> int:
        """Returns the length that a new sequence could reach now in short forward passes.

        This exceeds `free_tokens()` if sliding windows free pages between the passes.
        """
        return self._native.free_context_tokens()

    def reserve_block_pool(
        self, block_count: int, block_tokens: Any = 64, layer_groups: Any = None
    ) -> BlockPool:
        """Reserves cache memory whose block tables the caller manages.

        Args:
            block_count: The number of blocks.
            block_tokens: The number of tokens in a block, or a list with that of each layer group.
                Each is a multiple of `Client.info().page_tokens`.
            layer_groups: Lists of layer indices, with every layer in exactly one. Each group has
                its own block tables. A block holds one group at a time, so it costs the largest
                group's bytes. Default: one group of all layers.

        Raises:
            Error: RESOURCE_EXHAUSTED if the pool does not fit in the cache or the tenant's quota,
                UNIMPLEMENTED for a model of a `Cluster`, or INVALID_ARGUMENT.
        """
        block_count = _arguments.to_int("block_count", block_count)
        groups = make_block_groups(block_tokens, layer_groups, len(self.layers))
        native = self._native.reserve_block_pool(block_count, groups)
        return BlockPool(native, self.layers, groups, np.ndim(block_tokens) > 0)

    def get_max_block_count(self, block_tokens: Any = 64, layer_groups: Any = None) -> int:
        """Returns the largest `block_count` that `reserve_block_pool` would accept now."""
        groups = make_block_groups(block_tokens, layer_groups, len(self.layers))
        return self._native.get_max_block_count(groups)

    def prefill(
        self,
        layer: int,
        sequences: Sequences,
        q: Array,
        k: Array = None,
        v: Array = None,
        **options: Unpack[StepOptions],
    ) -> Array:
        """Appends `k` and `v` to one layer's cache, and computes causal attention for `q`.

        Tensors are NumPy arrays or PyTorch CPU tensors in f32, f16 or bf16, with any strides. The
        tokens of all sequences are concatenated on the first axis, with no padding.

        Args:
            layer: The layer's index.
            sequences: One sequence, or a list of them.
            q: `[tokens, q_heads, qk_dim]`, or a pair `(latent, rotary)` of parts of the last axis.
            k: `[tokens, kv_heads, qk_dim]`, or such a pair. Omit it if the layer has
                `kv_from_layer`.
            v: `[tokens, kv_heads, v_dim]`. Omit it if the layer has `v_from_k` or `kv_from_layer`.
            counts: The number of tokens of each sequence. By default a single sequence has all the
                tokens, and several sequences have one each.
            out: The array to write the output to.
            out_type: The output's type. Default: the type of `q`.
            return_lse: Whether to also return the log-sum-exp of each query's scores.
            sinks: An attention sink for each query head, for a layer with `sinks_per_step`.
            omit_sink: Whether to leave the sinks out, for a partial result that will be merged.
            wait: If false, the call returns a `Pending` at once.
            parents: For a speculation tree, the index of each token's parent, or -1 for a root.
            spans: `(begin, end)` ranges of the new tokens within which attention is bidirectional.
            query_positions: For a step with only `q`, the position of each query.
            key_offset: If the sequence is a later shard of a context, its first token's position.

            If `sequences` is a list, each of the last four is a list with a value, or None, for
            each sequence.

        Returns:
            The output, `[tokens, q_heads, v_dim]`, from the same library as `q`. With `return_lse`,
            `(out, lse)`, where `lse` is `[tokens, q_heads]` in f32.

        Raises:
            Error: For example INVALID_ARGUMENT for an invalid shape, type or value,
                RESOURCE_EXHAUSTED if the cache is full, or NOT_FOUND if a sequence no longer
                exists. A step is atomic: one that fails has appended nothing to any sequence.
        """
        return self._run_step("prefill", layer, sequences, q, k, v, options)

    def decode(
        self,
        layer: int,
        sequences: Sequences,
        q: Array,
        k: Array = None,
        v: Array = None,
        **options: Unpack[StepOptions],
    ) -> Array:
        """Works like `prefill`, but the server's metrics count the step as decode."""
        return self._run_step("decode", layer, sequences, q, k, v, options)

    def append(
        self,
        layer: int,
        sequences: Sequences,
        k: Array,
        v: Array = None,
        **options: Unpack[StepOptions],
    ) -> Any:
        """Appends `k` and `v` without computing attention. See `prefill` for the arguments.

        Returns:
            None, or a `Pending` with `wait=False`.
        """
        return self._run_step("prefill", layer, sequences, None, k, v, options)

    def query(
        self, layer: int, sequences: Sequences, q: Array, **options: Unpack[StepOptions]
    ) -> Array:
        """Computes attention for `q` without appending. See `prefill` for the arguments.

        By default, each sequence's queries have the positions of its last stored tokens.
        """
        return self._run_step("query", layer, sequences, q, None, None, options)

    def _run_step(
        self,
        operation: _Operation,
        layer: int,
        sequences: Sequences,
        q: Array,
        k: Array,
        v: Array,
        options: StepOptions,
    ) -> Array:
        native_sequences = _get_native_sequences(sequences)
        try:
            is_async = not options.pop("wait", True)
            args, output = self._make_step_args(
                operation,
                layer,
                len(native_sequences),
                isinstance(sequences, Sequence),
                q,
                k,
                v,
                **options,
            )
        except BaseException:
            # The caller may continue with other tokens than those whose IDs it registered for this
            # step, so those IDs must stay out of the prefix cache.
            if operation != "query":
                layer_index = int(layer) if layer in range(len(self.layers)) else -1
                for sequence in native_sequences:
                    sequence.record_rejected_step(layer_index)
            raise
        if is_async:
            return Pending(self._native.start_step(native_sequences, args), output)
        self._native.run_step(native_sequences, args)
        return None if output is None else output.get_result()

    def _make_step_args(
        self,
        operation: _Operation,
        layer: int,
        sequence_count: int,
        is_single_sequence: bool,
        /,
        q: Array,
        k: Array,
        v: Array,
        *,
        counts: Any = None,
        out: Array = None,
        out_type: Any = None,
        return_lse: bool = False,
        sinks: Any = None,
        omit_sink: bool = False,
        **layout_options: Any,
    ) -> tuple[_native.StepArgs, _arrays.Output | None]:
        """Validates a step. Returns the extension's arguments, and the output if there is a `q`."""
        if not 0 <= layer < len(self.layers):
            raise invalid_argument_error(f"layer is {layer}; expected 0 to {len(self.layers) - 1}")
        layer_spec = self.layers[layer]
        if k is None and v is None and operation != "query" and layer_spec.kv_from_layer is None:
            raise invalid_argument_error("k is missing; to attend without storing, call query()")

        # This runs for every layer of every token, so fields that keep their defaults are not set.
        args = _native.StepArgs()
        args.layer = layer
        if operation == "prefill":
            args.phase = _native.Phase.PREFILL
        elif operation == "query":
            args.at_end = True
        q, q_rope = _split_rotary_part("q", q)
        k, k_rope = _split_rotary_part("k", k)
        if q is not None:
            args.q = _arrays.export_input("q", q, STEP_AXES)
        if k is not None:
            args.k = _arrays.export_input("k", k, STEP_AXES)
        if v is not None:
            args.v = _arrays.export_input("v", v, STEP_AXES)
        if q_rope is not None:
            args.q_rope = _arrays.export_input("q_rope", q_rope, STEP_AXES)
        if k_rope is not None:
            args.k_rope = _arrays.export_input("k_rope", k_rope, STEP_AXES)
        output = None
        if q is not None:
            v_dim = layer_spec.v_dim or layer_spec.qk_dim
            output = _arrays.Output(q, v_dim, out, out_type, return_lse)
            args.output = output.native
        if counts is not None:
            args.counts = _arguments.to_int_list("counts", counts)
        if layout_options:
            args.layouts = _make_layouts(layout_options, sequence_count, is_single_sequence)
        if sinks is not None:
            args.sinks = _arguments.to_float_list("sinks", sinks)
        if omit_sink:
            args.omit_sink = True
        return args, output


def _convert_prefix(tokens: Any, salt: str | bytes) -> tuple[list[int], bytes]:
    if not isinstance(salt, str | bytes):
        raise invalid_argument_error(f"salt is a {type(salt).__name__}; expected a str or bytes")
    salt_bytes = salt.encode(errors="surrogatepass") if isinstance(salt, str) else salt
    return _arguments.to_token_ids(tokens), salt_bytes


def _split_rotary_part(name: str, value: Array) -> tuple[Array, Array]:
    """Returns `(latent, rotary)` for a pair, and `(value, None)` for anything else."""
    if not isinstance(value, tuple):
        return value, None
    if len(value) != 2:
        raise invalid_argument_error(
            f"{name} is a tuple of {len(value)}; expected one array, or (latent, rotary)"
        )
    return value


def _make_layouts(
    options: dict[str, Any], sequence_count: int, is_single_sequence: bool
) -> list[_native.TokenLayout]:
    """Converts the options in `_LAYOUT_OPTIONS` to a layout for each sequence."""
    if unknown_names := options.keys() - _LAYOUT_OPTIONS:
        raise TypeError(f"a step has no option {unknown_names.pop()!r}")

    def get_values_per_sequence(name: str) -> Any:
        values = options.get(name)
        if is_single_sequence or values is None:
            return [values] * sequence_count
        if not isinstance(values, Sized) or len(values) != sequence_count:
            raise invalid_argument_error(
                f"{name} is {values!r:.80}; expected a value for each of {sequence_count} sequences"
            )
        return values

    columns = map(get_values_per_sequence, _LAYOUT_OPTIONS)
    return [_make_layout(*values) for values in zip(*columns, strict=True)]


def _make_layout(
    parents: Any, spans: Any, query_positions: Any, key_offset: Any
) -> _native.TokenLayout:
    layout = _native.TokenLayout()
    if parents is not None:
        layout.parents = _arguments.to_int_list("parents", parents)
    if spans is not None:
        try:
            pairs = (_arguments.to_int_list("a span", span) for span in spans)
            layout.spans = [_native.Range(begin, end) for begin, end in pairs]
        except (TypeError, ValueError):
            message = f"spans is {spans!r:.80}; expected pairs of (begin, end)"
            raise invalid_argument_error(message) from None
    if query_positions is not None:
        layout.query_positions = _arguments.to_int_list("query_positions", query_positions)
    if key_offset is not None:
        layout.key_offset = _arguments.to_int("key_offset", key_offset)
    return layout


def _get_native_sequences(sequences: Sequences) -> list[_native.Sequence]:
    try:
        if isinstance(sequences, Sequence):
            return [sequences._native]
        return [sequence._native for sequence in sequences]
    except (AttributeError, TypeError):
        # The value stays out of the message, because it may be a secret handle.
        message = "sequences has an invalid type; expected a Sequence or a list of them"
        raise invalid_argument_error(message) from None
