"""Offers a server ten times its capacity, and reports its throughput, latency and peak memory.

The server runs on half of the cores, and its clients on the rest. Other flags go to the server.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from conftest import BIN, Server
from flood import run_flood
from usage import MIB, read_usage, reset_peak_memory

import attnd

OVERLOAD_FACTOR = 10
CAPACITY_SECONDS, RAMP_SECONDS, STEADY_SECONDS = 2, 4, 5
CAPACITY_CLIENT_COUNT = 4
# These two bound the number of calls in flight.
MAX_CLIENT_THREADS = 1200
CLIENT_MEMORY_BYTES = 2000 * MIB
MIN_THROUGHPUT_FRACTION = 0.9
GQA_LAYER = attnd.Layer(32, 2, 128)
LATENT_LAYER = attnd.Layer(128, 1, 576, 512, v_from_k=True)

# Makes one blocking call. Concurrent calls share an `out` tensor, which nothing reads.
Call = Callable[[], object]


def generate_tensor(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(ml_dtypes.bfloat16)


def create_context(
    client: attnd.Client, layer: attnd.Layer, token_count: int
) -> tuple[attnd.Model, attnd.Sequence]:
    model = client.create_model("overload", [layer])
    context, k = model.open_sequence(), generate_tensor(token_count, layer.kv_heads, layer.qk_dim)
    model.append(0, context, k, None if layer.v_from_k else k)
    return model, context


def prepare_decode(client: attnd.Client) -> Call:
    """Returns a call that decodes one DeepSeek-V3 token against 32,768 cached tokens."""
    model, context = create_context(client, LATENT_LAYER, 32768)
    q, out = generate_tensor(1, 128, 576), generate_tensor(1, 128, 512)
    idle_sequences = collections.deque(context.fork() for _ in range(MAX_CLIENT_THREADS))

    def query_idle_sequence() -> None:
        sequence = idle_sequences.pop()
        try:
            model.query(0, sequence, q, out=out)
        finally:
            idle_sequences.append(sequence)

    return query_idle_sequence


def prepare_prefill(client: attnd.Client) -> Call:
    """Returns a call that prefills 256 tokens after 8,192, in three request chunks."""
    model, context = create_context(client, GQA_LAYER, 8192)
    q, kv, out = (generate_tensor(256, head_count, 128) for head_count in (32, 2, 32))
    return lambda: model.prefill(0, context.fork(), q, kv, kv, out=out)


def prepare_stateless(client: attnd.Client) -> Call:
    """Returns a stateless call on 2,048 tokens, whose request has 18 MiB."""
    q, kv, out = (generate_tensor(1, 2048, head_count, 128) for head_count in (32, 2, 32))
    return lambda: client.attention(q, kv, kv, causal=True, out=out)


@dataclasses.dataclass(frozen=True)
class Case:
    prepare_call: Callable[[attnd.Client], Call]
    bytes_per_call: int  # The client memory that one call in flight takes.
    uses_shared_memory: bool
    timeout: float


CASES = {
    f"{name}-{transport}{suffix}": Case(
        prepare_call, bytes_per_call, transport == "shared", timeout
    )
    for name, suffix, prepare_call, bytes_per_call, timeout in [
        ("decode", "", prepare_decode, MIB, 120),
        ("decode", "-1s", prepare_decode, MIB, 1),
        ("prefill", "", prepare_prefill, 5 * MIB, 120),
        ("stateless", "", prepare_stateless, 34 * MIB, 120),
    ]
    for transport in ("shared", "grpc")
}


def read_flop_count(server: Server) -> float:
    """Returns the server's total FLOPs. It counts each batch, so unfinished steps are included."""
    metrics: dict[str, float] = server.get_metrics()
    return sum(value for name, value in metrics.items() if name.startswith("attnd_flops_total"))


def measure_capacity(call: Call, seconds: float) -> float:
    """Returns the calls per second that a few closed-loop clients complete."""

    def count_calls_until(end_time: float) -> int:
        call_count = 0
        while time.monotonic() < end_time:
            call()
            call_count += 1
        return call_count

    with concurrent.futures.ThreadPoolExecutor(CAPACITY_CLIENT_COUNT) as pool:
        start_time = time.monotonic()
        end_times = [start_time + seconds] * CAPACITY_CLIENT_COUNT
        return sum(pool.map(count_calls_until, end_times)) / (time.monotonic() - start_time)


def time_call(call: Call) -> tuple[str, float]:
    """Returns the outcome ("OK", or the error's reason or status) and the latency in seconds."""
    start_time, outcome = time.monotonic(), "OK"
    try:
        call()
    except attnd.Error as error:
        outcome = error.faults[0].reason if error.faults else error.code
    return outcome, time.monotonic() - start_time


def commit_cache_memory(server: Server) -> None:
    """Writes to every cache page, so that any later memory growth is outside the cache."""
    client = attnd.connect(server.address, shared_memory=False)
    model = client.create_model("cache_filler", [attnd.Layer(8, 8, 512)], "f32")
    kv = np.broadcast_to(np.zeros((1, 8, 512), np.float16), (model.free_tokens(), 8, 512))
    with model.open_sequence() as sequence:
        model.append(0, sequence, kv, kv)


@dataclasses.dataclass(frozen=True)
class LoadResult:
    latencies_by_outcome: dict[str, list[float]]  # In seconds, for the ramp and the steady phase.
    steady_calls_per_second: float  # Offered, whether accepted or rejected.
    steady_flops_per_second: float


def offer_load(server: Server, call: Call, calls_per_second: float, max_calls: int) -> LoadResult:
    """Starts calls as a Poisson process, for a ramp phase and then a steady phase.

    An arrival that finds `max_calls` calls in flight is skipped, and is not counted as offered.
    """
    rng = random.Random(1)
    calls: list[concurrent.futures.Future[tuple[str, float]]] = []
    running_calls: set[object] = set()
    phase_end_samples = []
    # The two extra threads read the metrics, so that doing so does not delay arrivals.
    with concurrent.futures.ThreadPoolExecutor(max_calls + 2) as pool:
        arrival_time = time.monotonic()
        for phase_seconds in (RAMP_SECONDS, STEADY_SECONDS):
            earlier_call_count, end_time = len(calls), arrival_time + phase_seconds
            while (arrival_time := arrival_time + rng.expovariate(calls_per_second)) < end_time:
                time.sleep(max(0, arrival_time - time.monotonic()))
                if len(running_calls) < max_calls:
                    calls.append(pool.submit(time_call, call))
                    running_calls.add(calls[-1])
                    calls[-1].add_done_callback(running_calls.remove)
            sample = pool.submit(lambda: (read_flop_count(server), time.monotonic()))
            phase_end_samples.append(sample)
    (start_flops, start_time), (end_flops, end_time) = (
        sample.result() for sample in phase_end_samples
    )
    latencies_by_outcome = collections.defaultdict(list)
    for future in calls:
        outcome, latency = future.result()
        latencies_by_outcome[outcome].append(latency)
    return LoadResult(
        latencies_by_outcome,
        steady_calls_per_second=(len(calls) - earlier_call_count) / STEADY_SECONDS,
        steady_flops_per_second=(end_flops - start_flops) / (end_time - start_time),
    )


def run_case(name: str, server: Server) -> bool:
    """Prints the case's table row, and returns whether the server met the targets."""
    case = CASES[name]
    client = attnd.connect(
        server.address, timeout=case.timeout, shared_memory=case.uses_shared_memory
    )
    call = case.prepare_call(client)
    initial_flops = read_flop_count(server)
    call()
    flops_per_call = read_flop_count(server) - initial_flops
    measure_capacity(call, 0.3)  # This warm-up takes the first page faults.
    capacity = measure_capacity(call, CAPACITY_SECONDS)
    reset_peak_memory(server.process.pid)
    initial_flops = read_flop_count(server)

    max_calls = min(MAX_CLIENT_THREADS, CLIENT_MEMORY_BYTES // case.bytes_per_call)
    result = offer_load(server, call, OVERLOAD_FACTOR * capacity, max_calls)
    other_latencies = dict(result.latencies_by_outcome)
    accepted_latencies = other_latencies.pop("OK", [])
    rejected_latencies = other_latencies.pop("QUEUE_FULL", [])
    other_error_counts = {outcome: len(latencies) for outcome, latencies in other_latencies.items()}

    # The server also computed the first chunks of steps that later failed. That work is not useful.
    total_flops = read_flop_count(server) - initial_flops
    useful_fraction = len(accepted_latencies) * flops_per_call / total_flops
    useful_calls_per_second = useful_fraction * result.steady_flops_per_second / flops_per_call
    throughput_fraction = useful_calls_per_second / capacity
    overhead_bytes = read_usage(server.process.pid).peak_resident_bytes - client.info().cache_bytes
    rejected_ms = 1000 * np.quantile(rejected_latencies or [np.nan], [0.5, 0.99])
    print(
        f"| `{name}` | {capacity:.0f} "
        f"| {result.steady_calls_per_second / capacity:.1f}× "  # noqa: RUF001
        f"| {throughput_fraction:.0%} | {np.quantile(accepted_latencies, 0.99):.1f} "
        f"| {rejected_ms[0]:.0f}, {rejected_ms[1]:.0f} "
        f"| {overhead_bytes / MIB:,.0f} | {other_error_counts or ''} |",
        flush=True,
    )
    return (
        throughput_fraction >= MIN_THROUGHPUT_FRACTION
        and not other_error_counts
        and bool(rejected_latencies)
    )


def main() -> None:
    case_names = [*CASES, "flood"]
    parser = argparse.ArgumentParser("./run overload", description=__doc__, allow_abbrev=False)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(case_names)}")
    options, server_flags = parser.parse_known_args()
    if unknown_names := set(options.cases) - set(case_names):
        parser.error(f"unknown case {unknown_names.pop()}; expected one of {', '.join(case_names)}")
    cores = sorted(os.sched_getaffinity(0))
    server_core_count = max(1, len(cores) // 2)
    os.sched_setaffinity(0, cores[server_core_count:] or cores)
    program = ("taskset", "-c", ",".join(map(str, cores[:server_core_count])), BIN / "attnd")
    print(
        "| Case | Capacity, calls/s | Offered | Throughput kept | Accepted p99, s "
        "| Refused p50, p99, ms | Peak beyond the cache, MiB | Other errors |\n" + "|---" * 8 + "|"
    )
    failed_names = []
    for name in options.cases or case_names:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            server = Server(directory, *server_flags, program=program)
            try:
                commit_cache_memory(server)
                if not (run_case(name, server) if name in CASES else run_flood(server, directory)):
                    failed_names.append(name)
            finally:
                server.stop()
    if failed_names:
        sys.exit(f"These cases missed their targets: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
