"""Runs a workload through the Python client and through the transformers adapter, for sweep.py.

Both use ordinary PyTorch tensors, which the client copies to shared memory and back.
"""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from native import WorkloadShape
from timing import FLOAT_TYPES, measure_seconds

import attnd
import attnd.transformers
from attnd.transformers._attention_interface import IMPLEMENTATION

# Runs the step on the next copy of its data, rolls it back, and returns its time in seconds.
TimedStep = Callable[[], float]

_RANDOM_PERIOD = 65521


def _make_random_tensor(shape: WorkloadShape, *sizes: int) -> torch.Tensor:
    """Repeats Gaussian values with a prime period, as attnd_bench does, to save time."""
    element_count = math.prod(sizes)
    pattern = torch.randn(
        min(element_count, _RANDOM_PERIOD), dtype=FLOAT_TYPES.get(shape.type, torch.bfloat16)
    )
    return pattern.repeat(element_count // _RANDOM_PERIOD + 1)[:element_count].view(sizes)


def _clone_inputs(shape: WorkloadShape, *tensors: torch.Tensor) -> list[list[torch.Tensor]]:
    return [[tensor.clone() for tensor in tensors] for _ in range(shape.copies)]


def _make_keys_and_values(shape: WorkloadShape, *leading_sizes: int) -> list[torch.Tensor]:
    """Returns K and V, or only K for MLA, shaped [*leading_sizes, kv_heads, head size]."""
    dims = [shape.dim] if shape.latent else [shape.dim, shape.v_dim]
    return [_make_random_tensor(shape, *leading_sizes, shape.kv_heads, dim) for dim in dims]


def _get_score_options(shape: WorkloadShape) -> dict[str, Any]:
    return {
        "softcap": shape.softcap or None,
        "alibi_slopes": attnd.alibi_slopes(shape.q_heads) if shape.alibi else None,
        "sinks": [1] * shape.q_heads if shape.sinks else None,
    }


def _make_stateless_step(client: attnd.Client, shape: WorkloadShape) -> TimedStep:
    batch_size, query_count = len(shape.new), shape.new[0]
    key_count = shape.cached[0] + query_count
    q = _make_random_tensor(shape, batch_size, query_count, shape.q_heads, shape.dim)
    copies = itertools.cycle(
        _clone_inputs(shape, q, *_make_keys_and_values(shape, batch_size, key_count))
    )
    options = {name: value for name, value in _get_score_options(shape).items() if value}
    if shape.window:
        options["window"] = (shape.window - 1, -1)
    if shape.mask:
        visible = torch.ones(query_count, key_count, dtype=torch.bool).tril(key_count - query_count)
        is_bool = shape.mask == "bool"
        options["mask"] = visible if is_bool else visible.to(FLOAT_TYPES[shape.mask]).log()
    else:
        options["causal"] = True
    return lambda: measure_seconds(functools.partial(client.attention, *next(copies), **options))


@contextlib.contextmanager
def prepare_client_step(client: attnd.Client, shape: WorkloadShape) -> Iterator[TimedStep | None]:
    """Creates the workload's model and sequences, yields its step, and deletes the model."""
    if shape.call == "stateless":
        yield _make_stateless_step(client, shape)
        return
    layer = attnd.Layer(
        shape.q_heads,
        shape.kv_heads,
        shape.dim,
        shape.v_dim,
        window=shape.window or None,
        chunk=shape.chunk or None,
        v_from_k=bool(shape.latent),
        sinks_per_step=bool(shape.sinks_per_step),
        **_get_score_options(shape),
    )
    model = client.create_model("bench-python", [layer], shape.type)
    cached_kv = _make_keys_and_values(shape, max(shape.cached))

    def open_filled_sequences() -> list[attnd.Sequence]:
        with model.open_sequence() as parent:
            model.append(0, parent, *(tensor[: shape.shared] for tensor in cached_kv))
            sequences = [parent.fork() for _ in shape.cached]
        for sequence, length in zip(sequences, shape.cached, strict=True):
            model.append(0, sequence, *(tensor[shape.shared : length] for tensor in cached_kv))
        return sequences

    tensors = _make_keys_and_values(shape, sum(shape.new))
    options: dict[str, Any] = {"counts": shape.new} if len(shape.new) > 1 else {}
    if shape.call == "step":
        tensors.insert(0, _make_random_tensor(shape, sum(shape.new), shape.q_heads, shape.dim))
        if shape.sinks_per_step:
            options["sinks"] = torch.ones(shape.q_heads)
    if shape.tree:
        # The nodes are in binary heap order. The root's parent is -1.
        options["parents"] = [[(node + 1) // 2 - 1 for node in range(n)] for n in shape.new]
    call = model.append if shape.call == "append" else model.prefill
    copies = [(open_filled_sequences(), inputs) for inputs in _clone_inputs(shape, *tensors)]
    copy_cycle = itertools.cycle(copies)

    def run_step() -> float:
        sequences, inputs = next(copy_cycle)
        seconds = measure_seconds(functools.partial(call, 0, sequences, *inputs, **options))
        for sequence, length in zip(sequences, shape.cached, strict=True):
            sequence.truncate(length)
        return seconds

    yield run_step
    # Dropping the references releases the sequences, which delete_model requires.
    copies.clear()
    copy_cycle = itertools.cycle(copies)
    client.delete_model(model.name)


def _make_transformers_model(shape: WorkloadShape) -> Any:
    """Returns a two-layer model with the workload's attention and minimal other weights.

    Returns None if none of the three model types below can express the workload.
    """
    has_unsupported_feature = (
        shape.tree or shape.shared or shape.chunk or shape.alibi or shape.latent
    )
    if shape.call != "step" or has_unsupported_feature or shape.dim != shape.v_dim:
        return None
    layer_types = ["sliding_attention" if shape.window else "full_attention"] * 2
    window_settings = {"layer_types": layer_types, "sliding_window": shape.window or 1}
    settings: dict[str, Any]
    if shape.sinks or shape.sinks_per_step:
        model_type, settings = (
            "gpt_oss",
            window_settings | {"num_local_experts": 1, "num_experts_per_tok": 1},
        )
    elif shape.softcap:
        model_type, settings = (
            "gemma2",
            window_settings | {"attn_logit_softcapping": float(shape.softcap)},
        )
    else:
        model_type, settings = "mistral", {"sliding_window": shape.window or None}
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=8,
        hidden_size=shape.q_heads,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=shape.q_heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.dim,
        **settings,
    )
    dtype = FLOAT_TYPES.get(shape.type, torch.bfloat16)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _make_left_padding_mask(lengths: list[int]) -> torch.Tensor:
    """Returns a [batch, max length] mask that is true in the last lengths[i] columns of row i."""
    return torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]


@contextlib.contextmanager
def prepare_transformers_step(
    client: attnd.Client, shape: WorkloadShape
) -> Iterator[TimedStep | None]:
    """Yields a step through the adapter, or None if the workload cannot run there.

    The step times only the second layer's attention function, because the first layer's also sets
    up the forward pass.
    """
    if (model := _make_transformers_model(shape)) is None:
        yield None
        return
    attnd_model = attnd.transformers.attach(model, client, kv_type=shape.type)
    cached_kv = _make_keys_and_values(shape, max(shape.cached))
    cached_mask = _make_left_padding_mask(shape.cached)

    def make_filled_cache() -> Any:
        """Appends K and V directly, because prefilling a long context would take seconds."""
        cache: Any = transformers.DynamicCache()
        model(torch.ones((len(shape.new), 1), dtype=torch.long), cache=cache)
        cache.crop(-1)
        batch_cache = cache.layers[0].batch_cache
        for sequence, length in zip(batch_cache.sequences, shape.cached, strict=True):
            for layer_index in range(2):
                attnd_model.append(
                    layer_index, sequence, *(tensor[:length] for tensor in cached_kv)
                )
        batch_cache.stored_mask = cached_mask
        return cache

    # Each cache has two layers, so it counts as two copies of the data.
    caches = [make_filled_cache() for _ in range((shape.copies + 1) // 2)]
    copy_cycle = itertools.cycle(caches)
    input_ids = _make_left_padding_mask(shape.new).long()
    mask = torch.cat([cached_mask.long(), input_ids], dim=1)
    attention = transformers.AttentionInterface()[IMPLEMENTATION]
    last_attention_seconds = 0.0

    def run_timed_attention(*args: Any, **options: Any) -> Any:
        nonlocal last_attention_seconds
        start = time.perf_counter()
        result = attention(*args, **options)
        last_attention_seconds = time.perf_counter() - start
        return result

    def run_step() -> float:
        cache = next(copy_cycle)
        model(input_ids, attention_mask=mask, cache=cache)
        cache.crop(-input_ids.shape[1])
        return last_attention_seconds

    transformers.AttentionInterface.register(IMPLEMENTATION, run_timed_attention)
    yield run_step
    transformers.AttentionInterface.register(IMPLEMENTATION, attention)
    for cache in caches:
        cache.reset()
    client.delete_model(attnd_model.name)
