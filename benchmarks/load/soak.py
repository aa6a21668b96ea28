"""Runs a server under mixed work and injected faults, checks every output, and looks for leaks.

Other flags go to the server.
"""

import argparse
import collections
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from conftest import ROOT, Server, generate_stubs
from lossy_proxy import LossyProxy
from soak_models import MODELS
from usage import MIB, Usage, read_usage

import attnd

# The clients' demand is about twice this cache. The short lease frees killed clients' sequences.
SERVER_FLAGS = ("--cache_size=4MiB", "--lease=2s")
# With one arena, malloc returns all free memory to the system, so resident memory reveals a leak.
SERVER_ENV = os.environ | {"MALLOC_ARENA_MAX": "1"}
CLIENT_COUNT = 4
MEAN_SECONDS_BETWEEN_KILLS = 4
POLL_INTERVAL_SECONDS = 0.1
ROUND_SECONDS = 60
# How long a round may run past its duration while it waits for required events.
EVENT_TIMEOUT_SECONDS = 300
# How long the server has to free its resources after a round.
IDLE_TIMEOUT_SECONDS = 60
# Each of these events is one output that matched the reference.
OUTPUT_EVENTS = ("prefill", "decode", "stateless", "unary", "pool")
# A soak test continues until each of these events has occurred.
REQUIRED_EVENTS = (
    *OUTPUT_EVENTS,
    *("shared-memory-session", "grpc-session", "fork", "truncate", "prefix-hit"),
    *("window-freed-pages", "DEADLINE_EXCEEDED", "cancel", "drop", "kill"),
)
# Growth up to these amounts is not a leak: malloc retains memory, and gRPC starts threads lazily.
MEMORY_TOLERANCE_BYTES = 8 * MIB
THREAD_COUNT_TOLERANCE = 4
# An idle server keeps this many call threads.
IDLE_CALL_THREAD_COUNT = 3


class SoakError(Exception):
    """The soak test found a wrong output, an unexpected error, a crash or a leak."""


class SoakTest:
    """Runs rounds of client processes, and checks that the server frees everything after each."""

    def __init__(self, server: Server, stub_directory: Path, proxy: LossyProxy, seed: int) -> None:
        self.server = server
        self.event_counts: collections.Counter[str] = collections.Counter()
        self.cache_occupancy_samples: list[float] = []
        self._proxy = proxy
        self._rng = random.Random(seed)
        self._event_lock = threading.Lock()  # Guards `event_counts` while clients run.
        self._client_env = os.environ | {
            "PYTHONPATH": f"{stub_directory}:{ROOT}/tests:{ROOT}/tests/support",
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._client = attnd.connect(server.address, shared_memory=False)
        for spec in MODELS:
            self._client.create_model(spec.name, spec.layers, spec.kv_type, fingerprint="soak")
        self._initial_usage = read_usage(server.process.pid)

    def run_rounds(self, seconds: float, required_events: Iterable[str]) -> None:
        """Runs at least two rounds that last `seconds` in total, and prints a line for each."""
        round_count = max(2, round(seconds / ROUND_SECONDS))
        idle_usages: list[Usage] = []
        for round_index in range(round_count):
            self.run_clients(seconds / round_count, required_events)
            # Only the first two rounds are baselines, so that a slow leak accumulates.
            usage = self.wait_until_idle(idle_usages[:2])
            idle_usages.append(usage)
            output_count = sum(self.event_counts[event] for event in OUTPUT_EVENTS)
            print(
                f"round {round_index + 1} of {round_count}: {output_count} outputs checked so far, "
                f"all pages free, {usage.resident_bytes / MIB:.1f} MiB, "
                f"{usage.thread_count} threads, {usage.descriptor_count} descriptors",
                flush=True,
            )

    def run_clients(self, seconds: float, required_events: Iterable[str] = ()) -> None:
        """Runs clients for at least `seconds`, and until all `required_events` have occurred."""
        end_time = time.monotonic() + seconds
        clients = [self._start_client() for _ in range(CLIENT_COUNT)]
        try:
            while (missing := self._find_missing(required_events)) or time.monotonic() < end_time:
                if time.monotonic() > end_time + EVENT_TIMEOUT_SECONDS:
                    raise SoakError(f"these events never occurred: {', '.join(missing)}")
                time.sleep(POLL_INTERVAL_SECONDS)
                if not self.server.is_running():
                    raise SoakError(f"the server exited:\n{self.server.read_log()}")
                if any(client.poll() is not None for client in clients):
                    break  # _kill_clients reports the client's error.
                info = self._client.info()
                self.cache_occupancy_samples.append(1 - info.free_bytes / info.cache_bytes)
                if self._rng.random() < POLL_INTERVAL_SECONDS / MEAN_SECONDS_BETWEEN_KILLS:
                    self._kill_clients([clients.pop(self._rng.randrange(CLIENT_COUNT))])
                    clients.append(self._start_client())
                    self._count_event("kill")
                with self._event_lock:
                    self.event_counts["drop"] = self._proxy.drop_count
        finally:
            self._kill_clients(clients)

    def wait_until_idle(
        self, baselines: list[Usage], timeout: float = IDLE_TIMEOUT_SECONDS
    ) -> Usage:
        """Returns the server's usage once it shows no leak, or raises SoakError after `timeout`.

        Memory and threads are compared with the largest of `baselines`, if there are any.
        """
        deadline = time.monotonic() + timeout
        while True:
            usage = read_usage(self.server.process.pid)
            has_timed_out = time.monotonic() > deadline
            # _find_leaks calls the server, which would keep spare call threads from exiting.
            if usage.call_thread_count <= IDLE_CALL_THREAD_COUNT or has_timed_out:
                if not (leaks := self._find_leaks(usage, baselines or [usage])):
                    return usage
                if has_timed_out:
                    raise SoakError(f"leaked {', '.join(leaks)}")
            time.sleep(0.5)

    def _find_leaks(self, usage: Usage, baselines: list[Usage]) -> list[str]:
        info = self._client.info()
        baseline_thread_count = max(baseline.thread_count for baseline in baselines)
        baseline_bytes = max(baseline.resident_bytes for baseline in baselines)
        excess_by_resource = {
            "sequences": info.sequences,
            "pages": info.used_pages,
            "bytes of cache": info.cache_bytes - info.free_bytes,
            "descriptors": usage.descriptor_count - self._initial_usage.descriptor_count,
            "call threads": usage.call_thread_count - IDLE_CALL_THREAD_COUNT,
            "threads": usage.thread_count - baseline_thread_count - THREAD_COUNT_TOLERANCE,
            "bytes of memory": usage.resident_bytes - baseline_bytes - MEMORY_TOLERANCE_BYTES,
        }
        return [f"{excess} {name}" for name, excess in excess_by_resource.items() if excess > 0]

    def _find_missing(self, events: Iterable[str]) -> list[str]:
        with self._event_lock:
            return [event for event in events if self.event_counts[event] == 0]

    def _count_event(self, event: str) -> None:
        with self._event_lock:
            self.event_counts[event] += 1

    def _start_client(self) -> subprocess.Popen[str]:
        program = Path(__file__).with_name("soak_client.py")
        seed = str(self._rng.getrandbits(32))
        client = subprocess.Popen(
            [sys.executable, program, self.server.address, self._proxy.address, seed],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=self._client_env,
        )
        threading.Thread(target=self._read_events, args=[client], daemon=True).start()
        return client

    def _read_events(self, client: subprocess.Popen[str]) -> None:
        assert client.stdout is not None
        with client.stdout:
            for line in client.stdout:
                self._count_event(line.strip())

    @staticmethod
    def _kill_clients(clients: list[subprocess.Popen[str]]) -> None:
        """Kills the clients, and raises SoakError if any had already failed."""
        errors = []
        for client in clients:
            client.kill()
            assert client.stderr is not None
            with client.stderr:
                stderr_text = client.stderr.read()
            if client.wait() != -signal.SIGKILL or "Traceback" in stderr_text:
                errors.append(f"the client {client.args!r} failed:\n{stderr_text}")
        if errors:
            raise SoakError("\n".join(errors))


def parse_duration(text: str) -> float:
    """Converts a duration such as "30s", "10m" or "1h" to seconds."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smh]?)", text)):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected a time such as 30s, 10m or 1h")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def main() -> None:
    parser = argparse.ArgumentParser("./run soak", description=__doc__, allow_abbrev=False)
    parser.add_argument("duration", nargs="?", type=parse_duration, default="10m")
    parser.add_argument(
        "--seed", type=int, default=1, help="seeds the clients' choices; timing still varies"
    )
    options, server_flags = parser.parse_known_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        generate_stubs(directory)
        server = Server(directory, *SERVER_FLAGS, *server_flags, env=SERVER_ENV)
        stack.callback(server.stop)
        test = SoakTest(server, directory, LossyProxy(server.address, options.seed), options.seed)
        try:
            test.run_rounds(options.duration, REQUIRED_EVENTS)
        except SoakError as error:
            sys.exit(f"FAILED with --seed={options.seed}: {error}")
    print(", ".join(f"{count} {event}" for event, count in test.event_counts.most_common()))
    occupancies = sorted(test.cache_occupancy_samples)
    print(f"The median cache occupancy was {occupancies[len(occupancies) // 2]:.0%}. Passed.")


if __name__ == "__main__":
    main()
