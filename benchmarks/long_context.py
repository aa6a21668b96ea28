"""Times long-context decoding on one and three servers, sequence copies, and host offload."""

import argparse
import contextlib
import functools
import statistics
import subprocess
from collections.abc import Callable, Iterator

import torch
from timing import measure_seconds

import attnd

LAYER = attnd.Layer(32, 8, 128)
BYTES_PER_TOKEN = {"bf16": 4096, "int8": 2112, "int4": 1216}  # For LAYER, by KV cache type.
# The number of tokens in each append, and in each shard of a sequence that spans servers.
CHUNK_TOKENS = 16384
Q = torch.randn(1, 32, 128, dtype=torch.bfloat16)
KV = torch.randn(CHUNK_TOKENS, 8, 128, dtype=torch.bfloat16)


def wait_for_address(server: subprocess.Popen[str]) -> str:
    """Reads the server's log until it reports the address that it listens on."""
    line = ""
    for line in server.stderr or []:
        if "listening on" in line:
            return line.split()[-1]
    raise SystemExit(f"the server did not start: {line}")


@contextlib.contextmanager
def start_servers(command: list[str], server_count: int, *flags: str) -> Iterator[list[str]]:
    """Yields the servers' addresses. Flags in `command` override `flags`."""
    arguments = [command[0], "--listen=127.0.0.1:0", "--metrics_listen=", *flags, *command[1:]]
    processes = [
        subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) for _ in range(server_count)
    ]
    try:
        yield [wait_for_address(process) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def measure_median_seconds(function: Callable[[], object], repeat_count: int) -> float:
    return statistics.median(measure_seconds(function) for _ in range(repeat_count))


def fill_sequence(model: attnd.Model, sequence: attnd.Sequence, length: int) -> attnd.Sequence:
    """Appends K and V until `sequence` has `length` tokens, and returns it."""
    while token_count := min(CHUNK_TOKENS, length - sequence.length()):
        model.append(0, sequence, KV[:token_count], KV[:token_count])
    return sequence


def make_decode_step(model: attnd.Model, sequence: attnd.Sequence) -> Callable[[], object]:
    return functools.partial(model.decode, 0, sequence, Q, KV[:1], KV[:1])


def time_long_context(title: str, client: attnd.Client) -> None:
    model = client.create_model("long", [LAYER])
    sequence = model.open_sequence()
    for length in (1 << 9, 1 << 16, 1 << 18, 1 << 20):
        fill_sequence(model, sequence, length)
        step_ms = measure_median_seconds(make_decode_step(model, sequence), 15) * 1e3
        ns_per_token = step_ms / length * 1e6
        print(f"{title:14}{length:>9} tokens {step_ms:8.3f} ms {ns_per_token:6.1f} ns per token")


def time_sequence_copy(addresses: list[str]) -> None:
    """Times copying a sequence from the first of two servers to the second."""
    for kv_type, bytes_per_token in BYTES_PER_TOKEN.items():
        source_model, destination_model = (
            attnd.connect(address).create_model(kv_type, [LAYER], kv_type) for address in addresses
        )
        sequence = fill_sequence(source_model, source_model.open_sequence(), 1 << 16)
        copy_sequence = functools.partial(destination_model.copy_sequence, sequence)
        tokens_per_second = sequence.length() / measure_median_seconds(copy_sequence, 5)
        gb_per_second = tokens_per_second * bytes_per_token / 1e9
        print(f"copy, {kv_type:8}{gb_per_second:6.2f} GB/s {tokens_per_second:10.0f} tokens/s")


def time_host_offload(address: str) -> None:
    """Compares decoding one resident sequence with cycling through eight.

    Only two fit in device memory, so each step of the cycle must load its sequence from the host.
    """
    length = 60000
    model = attnd.connect(address).create_model("tier", [LAYER])
    steps = [
        make_decode_step(model, fill_sequence(model, model.open_sequence(), length))
        for _ in range(8)
    ]
    resident_seconds = measure_median_seconds(steps[-1], 15)
    offloaded_seconds = measure_median_seconds(lambda: [step() for step in steps], 5) / len(steps)
    gb_per_second = length * BYTES_PER_TOKEN["bf16"] / (offloaded_seconds - resident_seconds) / 1e9
    print(
        f"host tier: {resident_seconds * 1e3:.1f} ms resident, "
        f"{offloaded_seconds * 1e3:.1f} ms offloaded; {gb_per_second:.1f} GB/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", nargs="+", help="the path of attnd and its flags, after --")
    command = parser.parse_args().command
    torch.set_num_threads(1)
    with start_servers(command, 1, "--cache_size=5GiB") as addresses:
        time_long_context("one server", attnd.connect(addresses[0]))
    with start_servers(command, 3, "--cache_size=2GiB", "--threads=1") as addresses:
        time_long_context("three servers", attnd.connect_all(addresses, split=CHUNK_TOKENS))
    with start_servers(command, 2, "--cache_size=2GiB") as addresses:
        time_sequence_copy(addresses)
    with start_servers(command, 1, "--cache_size=512MiB", "--host_cache_size=2GiB") as addresses:
        time_host_offload(addresses[0])


if __name__ == "__main__":
    main()
