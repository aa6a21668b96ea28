"""Checks that a server's CPU time and memory grow about linearly with each kind of size.

Each case runs at a typical size and at ten times that size. Other flags go to the server.
"""

import argparse
import contextlib
import dataclasses
import functools
import queue
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from conftest import NO_PROXY, Server, Stubs, generate_stubs, wait_until
from usage import MIB, read_cpu_seconds, read_usage, reset_peak_memory

import attnd

# Linear growth is 10 and quadratic growth is 100. The margin allows for more CPU cache misses.
MAX_GROWTH_FACTOR = 20
# Smaller memory increases are rounded up to this, since they mostly reflect malloc's granularity.
MIN_MEMORY_BYTES = MIB
# The fastest trial is reported, since the cost of a page fault varies severalfold.
TRIAL_COUNT = 3
LAYER = attnd.Layer(1, 1, 16)


@dataclasses.dataclass
class Trial:
    """A new server with its clients, and the resources that it spent on one case."""

    server: Server
    pb: Any  # The generated attnd_pb2 module.
    stub: Any
    client: attnd.Client
    cpu_seconds: float = 0
    memory_bytes: int = 0

    @contextlib.contextmanager
    def measure_cpu_time(self) -> Iterator[None]:
        start_seconds = read_cpu_seconds(self.server.process.pid)
        yield
        self.cpu_seconds += read_cpu_seconds(self.server.process.pid) - start_seconds

    def create_model(self, layer_count: int = 1) -> attnd.Model:
        return self.client.create_model("m", [LAYER] * layer_count, fingerprint="scaling")


def make_ones(token_count: int) -> Any:
    return np.ones((token_count, 1, 16), np.float32)


def append_tokens(model: attnd.Model, sequence: attnd.Sequence, token_count: int) -> attnd.Sequence:
    """Appends to layer 0, and returns `sequence`."""
    model.append(0, sequence, make_ones(token_count), make_ones(token_count))
    return sequence


def run_decode_passes(model: attnd.Model, batch: list[attnd.Sequence], pass_count: int) -> None:
    qkv = make_ones(len(batch))
    for _ in range(pass_count):
        for layer_index in range(len(model.layers)):
            model.decode(layer_index, batch, qkv, qkv, qkv)


def open_and_release_sequences(trial: Trial, sequence_count: int) -> None:
    model = trial.create_model()
    with trial.measure_cpu_time():
        sequences = [append_tokens(model, model.open_sequence(), 1) for _ in range(sequence_count)]
        for sequence in sequences:
            sequence.release()


def list_sequences(trial: Trial, sequence_count: int) -> None:
    trial.create_model()
    with trial.measure_cpu_time():
        for _ in range(sequence_count // 1000):
            trial.stub.OpenSequences(trial.pb.OpenSequencesRequest(model="m", count=1000))
        request = trial.pb.ListSequencesRequest()
        while listed_sequences := trial.stub.ListSequences(request).sequences:
            request.after = listed_sequences[-1].id


def decode_large_batch(trial: Trial, entry_count: int) -> None:
    trial.create_model()
    # Both sizes use gRPC, because a large enough step would fall back to it from shared memory.
    model = attnd.connect(trial.server.address, shared_memory=False).get_model("m")
    batch = [model.open_sequence() for _ in range(entry_count)]
    with trial.measure_cpu_time():
        run_decode_passes(model, batch, 20)


def decode_forks(trial: Trial, fork_count: int) -> None:
    model = trial.create_model()
    parent = append_tokens(model, model.open_sequence(), 4100)
    with trial.measure_cpu_time():
        run_decode_passes(model, [parent.fork() for _ in range(fork_count)], 5)


def create_and_delete_models(trial: Trial, model_count: int) -> None:
    with trial.measure_cpu_time():
        for index in range(model_count):
            trial.client.create_model(f"m{index}", [LAYER] * 32)
        for index in range(model_count):
            trial.client.delete_model(f"m{index}")


def decode_deep_model(trial: Trial, layer_count: int) -> None:
    model = trial.create_model(layer_count)
    with trial.measure_cpu_time():
        run_decode_passes(model, [model.open_sequence(range(1000)) for _ in range(16)], 10)


def decode_long_context(trial: Trial, token_count: int) -> None:
    model = trial.create_model()
    with trial.measure_cpu_time():
        sequence = model.open_sequence(np.arange(token_count))
        for _ in range(token_count // 1000):
            append_tokens(model, sequence, 1000)
        run_decode_passes(model, [sequence, model.open_sequence(np.arange(token_count))], 5)


def cache_prefixes(trial: Trial, prefix_count: int) -> None:
    model = trial.create_model()
    with trial.measure_cpu_time():
        for index in range(prefix_count):
            append_tokens(model, model.open_sequence([index] * 129), 129).release()


def use_streams(trial: Trial, stream_count: int) -> None:
    request_queues: list[queue.SimpleQueue[Any]] = [
        queue.SimpleQueue() for _ in range(stream_count)
    ]
    with trial.measure_cpu_time():
        streams = [trial.stub.Stream(iter(requests.get, None)) for requests in request_queues]
        for _ in range(5):
            for requests, stream in zip(request_queues, streams, strict=True):
                requests.put(trial.pb.StreamRequest(renew={}))
                next(stream)
        for requests, stream in zip(request_queues, streams, strict=True):
            requests.put(None)
            list(stream)


def connect_clients(trial: Trial, client_count: int) -> None:
    trial.create_model()
    with trial.measure_cpu_time():
        models = [attnd.connect(trial.server.address).get_model("m") for _ in range(client_count)]
        for model in models:
            run_decode_passes(model, [model.open_sequence()], 5)


def drain_queued_steps(trial: Trial, step_count: int, uses_one_sequence: bool = False) -> None:
    """Queues steps behind a long step that includes their sequences, then cancels the long step.

    The measurement covers the time from the cancellation until all the queued steps have finished.
    """
    model, long_token_count = trial.create_model(), 400_000
    long_sequence = append_tokens(model, model.open_sequence(), long_token_count)
    sequence_count = 1 if uses_one_sequence else step_count
    sequences = [append_tokens(model, model.open_sequence(), 1) for _ in range(sequence_count)]

    def start_query(*entries: tuple[attnd.Sequence, int]) -> Any:
        """Starts a step that queries every position of each (sequence, length) entry."""
        q = make_ones(sum(length for _, length in entries))
        return trial.stub.Prefill.future(
            trial.pb.StepRequest(
                model="m",
                layer=0,
                # With one request ID for all, cancelling the long step does not abort the others.
                request_id="shared request ID",
                entries=[
                    {
                        "sequence": sequence.handle,
                        "position": length,
                        "version": 1,
                        "tokens": length,
                    }
                    for sequence, length in entries
                ],
                q={"type": trial.pb.DATA_TYPE_F32, "shape": q.shape, "data": q.tobytes()},
            )
        )

    def wait_until_queued(call_count: int) -> None:
        wait_until(lambda: trial.server.get_metrics()["attnd_queued_calls"] >= call_count)

    short_entries = [(sequence, 1) for sequence in sequences]
    long_call = start_query(*short_entries, (long_sequence, long_token_count))
    wait_until_queued(1)
    calls = [start_query(short_entries[index % sequence_count]) for index in range(step_count)]
    wait_until_queued(step_count + 1)
    with trial.measure_cpu_time():
        long_call.cancel()
        for call in calls:
            call.result()


Workload = Callable[[Trial, int], None]

# Maps each case's name to its workload and its typical size.
CASES: dict[str, tuple[Workload, int]] = {
    "sequences": (open_and_release_sequences, 2000),
    "listing": (list_sequences, 25_000),
    "entries": (decode_large_batch, 256),
    "forks": (decode_forks, 256),
    "models": (create_and_delete_models, 100),
    "layers": (decode_deep_model, 50),
    "tokens": (decode_long_context, 200_000),
    "prefixes": (cache_prefixes, 1000),
    "streams": (use_streams, 100),
    "clients": (connect_clients, 50),
    "queued": (drain_queued_steps, 100),
    "queued-in-line": (functools.partial(drain_queued_steps, uses_one_sequence=True), 100),
}


def run_trial(
    workload: Workload, size: int, log_directory: Path, stubs: Stubs, server_flags: list[str]
) -> Trial:
    server = Server(log_directory, "--threads=1", *server_flags)
    try:
        with grpc.insecure_channel(server.address, [NO_PROXY]) as channel:
            stub = stubs.services.AttentionServiceStub(channel)
            trial = Trial(server, stubs.messages, stub, attnd.connect(server.address))
            stub.GetInfo(stubs.messages.GetInfoRequest())  # Connects before the measurement.
            reset_peak_memory(server.process.pid)
            initial_bytes = read_usage(server.process.pid).resident_bytes
            workload(trial, size)
            trial.memory_bytes = read_usage(server.process.pid).peak_resident_bytes - initial_bytes
            return trial
    finally:
        server.stop()


def main() -> None:
    parser = argparse.ArgumentParser("./run scaling", description=__doc__, allow_abbrev=False)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}")
    options, server_flags = parser.parse_known_args()
    if unknown_names := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown_names.pop()}; expected one of {', '.join(CASES)}")
    print("| Case | Sizes | Processor, ms | Growth | Memory, MiB | Growth |\n" + "|---" * 6 + "|")
    failed_names = []
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        stubs = generate_stubs(directory)

        def run_trials(workload: Workload, size: int) -> Trial:
            """Returns the fastest trial."""
            trials = (
                run_trial(workload, size, directory, stubs, server_flags)
                for _ in range(TRIAL_COUNT)
            )
            return min(trials, key=lambda trial: trial.cpu_seconds)

        for name in options.cases or CASES:
            workload, size = CASES[name]
            typical, large = run_trials(workload, size), run_trials(workload, 10 * size)
            time_growth = large.cpu_seconds / typical.cpu_seconds
            memory_growth = large.memory_bytes / max(typical.memory_bytes, MIN_MEMORY_BYTES)
            print(
                f"| `{name}` | {size:,}; {10 * size:,} "
                f"| {typical.cpu_seconds * 1000:,.1f}; {large.cpu_seconds * 1000:,.0f} "
                f"| {time_growth:.1f} "
                f"| {typical.memory_bytes / MIB:.1f}; {large.memory_bytes / MIB:.1f} "
                f"| {memory_growth:.1f} |",
                flush=True,
            )
            if max(time_growth, memory_growth) > MAX_GROWTH_FACTOR:
                failed_names.append(name)
    if failed_names:
        sys.exit(f"These cases grew more than {MAX_GROWTH_FACTOR} times: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
