"""Measures the Python client's overhead per step, and compares stateless attention with SDPA."""

import argparse
import functools
import json
import statistics
import subprocess
import time
from typing import Any

import ml_dtypes
import numpy as np
import torch
from timing import measure_median_ms
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnd

WORKLOAD = "decode-short,cached=0,window=1"
ROUND_COUNT = 9
POOL_BATCH_SIZE = 32
POOL_LAYER_COUNT = 32


def measure_python_step_us(client: attnd.Client, dtype: Any) -> float:
    """Times WORKLOAD as `attnctl bench` does, except that each step allocates its output."""
    model = client.create_model("python-step", [attnd.Layer(32, 8, 128, window=1)])
    q, k, v = (client.empty((1, head_count, 128), dtype) for head_count in (32, 8, 8))
    q[...] = k[...] = v[...] = 1
    step_seconds = []
    with model.open_sequence() as sequence:
        for _ in range(5000):
            start = time.perf_counter()
            model.decode(0, sequence, q, k, v)
            step_seconds.append(time.perf_counter() - start)
            sequence.truncate(0)
    client.delete_model(model.name)
    return statistics.median(step_seconds) * 1e6


def measure_pool_overhead_us(client: attnd.Client, layer: attnd.Layer) -> float:
    """Returns the median time per layer that a block pool's decode pass spends outside the kernels.

    It includes `plan_batch`, sending the tables, and copying the output to the caller's tensor.
    """
    model = client.create_model("python-pool-step", [layer] * POOL_LAYER_COUNT)
    q, k, v, out = (
        client.empty((POOL_BATCH_SIZE, head_count, layer.qk_dim), torch.bfloat16)
        for head_count in (layer.q_heads, layer.kv_heads, layer.kv_heads, layer.q_heads)
    )
    q[...] = k[...] = v[...] = 1
    block_tables = np.arange(POOL_BATCH_SIZE, dtype=np.int32)[:, None]
    # One token of context keeps the kernels short, so that the client is not put to sleep.
    lengths = np.ones(POOL_BATCH_SIZE, np.int32)
    overhead_seconds = []
    with model.reserve_block_pool(POOL_BATCH_SIZE, client.info().page_tokens) as pool:
        for _ in range(200):
            start = time.perf_counter()
            plan = pool.plan_batch(block_tables, lengths, lengths)
            for layer_index in range(POOL_LAYER_COUNT):
                plan.run_layer(layer_index, q, k, v, out=out)
            overhead_seconds.append(time.perf_counter() - start - plan.kernel_seconds)
    client.delete_model(model.name)
    return statistics.median(overhead_seconds) / POOL_LAYER_COUNT * 1e6


def print_pool_overheads(clients: dict[str, attnd.Client]) -> None:
    for layer in (attnd.Layer(1, 1, 64), attnd.Layer(9, 3, 64), attnd.Layer(32, 8, 128)):
        overheads = (
            f"{name} {measure_pool_overhead_us(client, layer):.1f}"
            for name, client in clients.items()
        )
        print(
            f"Microseconds that a block pool adds per layer, at a batch of {POOL_BATCH_SIZE} with "
            f"{layer.q_heads}/{layer.kv_heads} heads of {layer.qk_dim}: {', '.join(overheads)}"
        )


def measure_cpp_step_us(attnctl: str, address: str) -> float:
    command = [attnctl, f"--server={address}", "--duration=100ms", "--json", "bench", WORKLOAD]
    return float(json.loads(subprocess.check_output(command))[0]["step_ms"]) * 1e3


def print_stateless_times(clients: dict[str, attnd.Client], token_count: int) -> None:
    """Gives attnd and SDPA ordinary PyTorch tensors, each in its native layout."""
    token_major_qkv = [
        torch.randn(1, token_count, head_count, 128, dtype=torch.bfloat16)
        for head_count in (32, 8, 8)
    ]
    q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in token_major_qkv)
    calls = {
        name: functools.partial(client.attention, *token_major_qkv, causal=True)
        for name, client in clients.items()
    } | {"PyTorch": functools.partial(sdpa, q, k, v, is_causal=True, enable_gqa=True)}
    times = (f"{name} {measure_median_ms(call, 0.5):.3f}" for name, call in calls.items())
    print(f"A causal stateless call of {token_count} tokens, in ms: {', '.join(times)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attnctl", required=True, help="the path of attnctl")
    parser.add_argument("--server", required=True, help="the server's address")
    args = parser.parse_args()
    client = attnd.connect(args.server)
    for name, dtype in (("PyTorch", torch.bfloat16), ("NumPy", ml_dtypes.bfloat16)):
        overheads_us = [
            measure_python_step_us(client, dtype) - measure_cpp_step_us(args.attnctl, args.server)
            for _ in range(ROUND_COUNT)
        ]
        print(f"Python adds {statistics.median(overheads_us):.1f} microseconds with {name}")
    print_pool_overheads({"shared memory": client, "embedded": attnd.start_engine(backend="cpu")})
    clients = {"shared memory": client, "gRPC": attnd.connect(args.server, shared_memory=False)}
    for token_count in (16, 2048):
        print_stateless_times(clients, token_count)


if __name__ == "__main__":
    main()
