"""One client process of the soak test: soak_client.py SERVER_ADDRESS PROXY_ADDRESS SEED.

It makes random calls and checks their outputs until it is killed. For each event, it prints a line
with the event's name, which soak.py counts.
"""

import contextlib
import dataclasses
import functools
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import attnd_pb2
import attnd_pb2_grpc
import grpc
import numpy as np
from numpy_reference import compute_causal_attention, compute_relative_error
from soak_models import MODELS, PROMPTS, FloatArray, SoakModel, generate_gaussian

import attnd

LONG_TIMEOUT_SECONDS = 60
MAX_SEQUENCES = 8
MAX_TOKENS = 1500
MAX_ATTEMPTS = 4
# All clients are active during the same part of each period. They therefore contend with each
# other, and still leave the cores idle for most of the time.
PERIOD_SECONDS, ACTIVE_SECONDS = 0.5, 0.18


def report_event(event: str) -> None:
    os.write(1, f"{event}\n".encode())


def check_output(event: str, spec: SoakModel, out: FloatArray, expected: Any) -> None:
    error = compute_relative_error(out, expected)
    assert error <= spec.tolerance, (
        f"wrong output: {event} on model {spec.name} has a relative error of {error:.2g}; "
        f"expected at most {spec.tolerance}"
    )
    report_event(event)


@dataclasses.dataclass(eq=False)
class TrackedSequence:
    """A sequence, with the IDs of the tokens that the server should hold for it."""

    sequence: attnd.Sequence
    token_ids: list[int]
    last_use_time: float  # A lower bound on when the server last renewed the lease.


class Session:
    """One connection's random calls on one model.

    The session raises any error that its randomly chosen transport and timeout cannot explain.
    """

    def __init__(self, server_address: str, proxy_address: str, rng: random.Random) -> None:
        self.server_address = server_address
        self.rng = rng
        self.tensor_rng = np.random.default_rng(rng.getrandbits(32))
        self.spec = rng.choice(MODELS)
        self.sequences: list[TrackedSequence] = []
        self.allowed_statuses = {"RESOURCE_EXHAUSTED"}
        self.address, self.timeout = server_address, float(LONG_TIMEOUT_SECONDS)
        if rng.random() < 0.3:
            self.address = proxy_address
            self.allowed_statuses.add("UNAVAILABLE")
        if rng.random() < 0.4:
            self.timeout = 0.001 * 40 ** rng.random()
            self.allowed_statuses.add("DEADLINE_EXCEEDED")
        self.uses_shared_memory = self.address == server_address and rng.random() < 0.6
        self.lease_seconds = float("inf")

    def run_operations(self) -> None:
        with self.suppress_allowed_errors():
            self.client = attnd.connect(
                self.address, timeout=self.timeout, shared_memory=self.uses_shared_memory
            )
            self.lease_seconds = self.client.info().lease
            self.model = self.client.get_model(self.spec.name)
            report_event("shared-memory-session" if self.client.shares_memory else "grpc-session")
            # Repetition weights the random choice.
            operations = [
                *[self.run_decode] * 6,
                *[self.open_sequence, self.run_prefill, self.fork_sequence, self.truncate_sequence]
                * 2,
                self.release_sequence,
                self.reserve_tokens,
                self.pin_and_unpin_prefix,
                self.run_stateless_call,
                self.cancel_and_retry_step,
                self.run_block_pool,
            ]
            for _ in range(self.rng.randint(5, 150)):
                if (phase_seconds := time.monotonic() % PERIOD_SECONDS) > ACTIVE_SECONDS:
                    time.sleep(PERIOD_SECONDS - phase_seconds)
                with self.suppress_allowed_errors():
                    self.rng.choice(operations if self.sequences else [self.open_sequence])()
                del self.sequences[:-MAX_SEQUENCES]

    @contextlib.contextmanager
    def suppress_allowed_errors(self) -> Iterator[None]:
        """Reports allowed errors as events. NOT_FOUND is allowed if a lease may have expired."""
        try:
            yield
        except attnd.Error as error:
            oldest_valid_time = time.monotonic() - self.lease_seconds
            is_expiry = error.code == "NOT_FOUND" and any(
                tracked.last_use_time < oldest_valid_time for tracked in self.sequences
            )
            if error.code not in self.allowed_statuses and not is_expiry:
                raise
            if is_expiry:
                self.sequences.clear()
            report_event(error.faults[0].reason if error.faults else error.code)

    def retry_call(self, call: Callable[[], object], attempt_count: int = MAX_ATTEMPTS) -> bool:
        """Returns whether an attempt succeeded. It stops early if the sequences have expired."""
        for _ in range(attempt_count):
            with self.suppress_allowed_errors():
                call()
                return True
            if not self.sequences:
                break
        return False

    def generate_token_ids(self, min_count: int, max_count: int) -> list[int]:
        return self.rng.choices(range(1000), k=self.rng.randint(min_count, max_count))

    def generate_q(self, layer: attnd.Layer, token_count: int) -> FloatArray:
        return generate_gaussian(self.tensor_rng, token_count, layer.q_heads, layer.qk_dim)

    def open_sequence(self) -> None:
        token_ids = self.rng.choice([[], *PROMPTS]) + self.generate_token_ids(1, 80)
        start_time = time.monotonic()
        sequence = self.model.open_sequence(token_ids)
        if hit_length := sequence.length():
            report_event("prefix-hit")
        self.sequences.append(TrackedSequence(sequence, token_ids[:hit_length], start_time))
        self.run_forward_pass("prefill", {self.sequences[-1]: token_ids[hit_length:]})

    def run_prefill(self) -> None:
        batch = self.rng.sample(self.sequences, min(len(self.sequences), self.rng.randint(1, 2)))
        new_ids = {tracked: self.generate_token_ids(2, 200) for tracked in batch}
        self.run_forward_pass("prefill", new_ids)

    def run_decode(self) -> None:
        batch = self.rng.sample(self.sequences, self.rng.randint(1, len(self.sequences)))
        new_ids = {tracked: self.generate_token_ids(1, 1) for tracked in batch}
        self.run_forward_pass("decode", new_ids)

    def run_forward_pass(self, method: str, new_ids: dict[TrackedSequence, list[int]]) -> None:
        """Appends `new_ids` in every layer. If a layer fails, it rolls back the earlier layers."""
        if any(len(tracked.token_ids) > MAX_TOKENS for tracked in new_ids):
            return
        start_time = time.monotonic()
        for layer_index in range(len(self.spec.layers)):
            step = self.prepare_step(method, layer_index, new_ids)
            if not self.retry_call(step, self.rng.randint(1, MAX_ATTEMPTS)):
                for tracked in new_ids:
                    self.truncate_or_drop(tracked, len(tracked.token_ids))
                return
        for tracked, token_ids in new_ids.items():
            tracked.token_ids = tracked.token_ids + token_ids  # Forks share the old list.
            tracked.last_use_time = start_time
        for tracked in new_ids:
            if self.rng.random() < 0.5:
                tracked.sequence.extend_tokens(tracked.token_ids[tracked.sequence.named_tokens :])

    def prepare_step(
        self, method: str, layer_index: int, new_ids: dict[TrackedSequence, list[int]]
    ) -> Callable[[], None]:
        """Returns a function that calls `Model.prefill` or `Model.decode` and checks its output."""
        counts = [len(token_ids) for token_ids in new_ids.values()]
        contexts = [tracked.token_ids + token_ids for tracked, token_ids in new_ids.items()]

        def run_step(q: FloatArray, k: FloatArray, v: FloatArray) -> Any:
            batch = [tracked.sequence for tracked in new_ids]
            lengths = [sequence.length(layer_index) for sequence in batch]
            expected_lengths = [len(tracked.token_ids) for tracked in new_ids]
            assert lengths == expected_lengths, (
                f"a failed step left the lengths {lengths}; expected {expected_lengths}"
            )
            return getattr(self.model, method)(layer_index, batch, q, k, v, counts=counts)

        return self.prepare_checked_step(method, layer_index, contexts, counts, run_step)

    def prepare_checked_step(
        self,
        event: str,
        layer_index: int,
        contexts: list[list[int]],
        counts: list[int],
        run_step: Callable[[FloatArray, FloatArray, FloatArray], Any],
    ) -> Callable[[], None]:
        """Returns a function that calls `run_step(q, k, v)` and checks its output.

        Each context is a list of token IDs, of which the last `counts[i]` are new.
        """
        layer = self.spec.layers[layer_index]
        q_by_entry = [self.generate_q(layer, count) for count in counts]
        kv_by_entry = [self.spec.compute_kv(layer_index, token_ids) for token_ids in contexts]
        new_kv = [(k[-n:], v[-n:]) for (k, v), n in zip(kv_by_entry, counts, strict=True)]
        q = np.concatenate(q_by_entry)
        k, v = (np.concatenate(tensors) for tensors in zip(*new_kv, strict=True))

        def run_and_check_step() -> None:
            out_by_entry = np.split(run_step(q, k, v), np.cumsum(counts)[:-1])
            for entry_out, entry_q, kv in zip(out_by_entry, q_by_entry, kv_by_entry, strict=True):
                expected, _ = compute_causal_attention(entry_q, *kv, layer.window)
                check_output(event, self.spec, entry_out, expected)

        return run_and_check_step

    def truncate_or_drop(self, tracked: TrackedSequence, length: int) -> None:
        """Truncates the sequence. If that fails, its length is unknown, so it is dropped."""
        if tracked in self.sequences and self.retry_call(lambda: tracked.sequence.truncate(length)):
            tracked.token_ids = tracked.token_ids[:length]
            report_event("truncate")
        elif tracked in self.sequences:
            self.sequences.remove(tracked)

    def truncate_sequence(self) -> None:
        tracked = self.rng.choice(self.sequences)
        if (min_length := tracked.sequence.min_truncate) > 0:
            report_event("window-freed-pages")
        self.truncate_or_drop(tracked, self.rng.randint(min_length, len(tracked.token_ids)))

    def fork_sequence(self) -> None:
        parent, start_time = self.rng.choice(self.sequences), time.monotonic()
        self.sequences.append(TrackedSequence(parent.sequence.fork(), parent.token_ids, start_time))
        report_event("fork")

    def release_sequence(self) -> None:
        self.sequences.pop(self.rng.randrange(len(self.sequences))).sequence.release()

    def reserve_tokens(self) -> None:
        self.rng.choice(self.sequences).sequence.reserve(self.rng.randint(1, 1000))

    def pin_and_unpin_prefix(self) -> None:
        self.model.pin_prefix(prompt := self.rng.choice(PROMPTS))
        self.model.unpin_prefix(prompt)

    def run_stateless_call(self) -> None:
        layer = self.spec.layers[-1]
        k, v = self.spec.compute_kv(len(self.spec.layers) - 1, self.generate_token_ids(1, 300))
        q = self.generate_q(layer, self.rng.randint(1, min(len(k), 50)))
        window = ((layer.window or 0) - 1, -1)
        out = self.client.attention(q[None], k[None], v[None], causal=True, window=window)
        expected, _ = compute_causal_attention(q, k, v, layer.window)
        check_output("stateless", self.spec, out[0], expected)

    def run_block_pool(self) -> None:
        """Prefills and decodes two rows that share a block, in a new pool with shuffled blocks."""
        start_time = time.monotonic()
        block_tokens = self.client.info().page_tokens
        shared_block, *own_blocks = self.rng.sample(range(3), 3)
        block_tables = [[shared_block, block] for block in own_blocks]
        shared_ids = self.generate_token_ids(block_tokens, block_tokens)
        rows = [shared_ids + self.generate_token_ids(1, block_tokens - 3) for _ in own_blocks]
        # The second row writes the shared block in the same step in which the first row reads it.
        counts = [len(rows[0]) - block_tokens, len(rows[1])]
        try:
            with self.model.reserve_block_pool(3, block_tokens) as pool:
                for _ in range(4):
                    plan = pool.plan_batch(block_tables, [len(row) for row in rows], counts)
                    for layer_index in range(len(self.spec.layers)):
                        run_layer = functools.partial(plan.run_layer, layer_index)
                        self.prepare_checked_step("pool", layer_index, rows, counts, run_layer)()
                    rows = [row + self.generate_token_ids(1, 1) for row in rows]
                    counts = [1, 1]
        except attnd.Error as error:
            may_have_expired = time.monotonic() - start_time > self.lease_seconds
            if error.code != "NOT_FOUND" or not may_have_expired:
                raise

    def cancel_and_retry_step(self) -> None:
        """Cancels a unary step at a random time, and retries it with the same `request_id`."""
        layer, start_time = self.spec.layers[0], time.monotonic()
        k, v = self.spec.compute_kv(0, self.generate_token_ids(50, 200))
        q = self.generate_q(layer, len(k))
        sequence = self.model.open_sequence()
        entry = {"sequence": sequence.handle, "position": 0, "version": 1, "tokens": len(k)}
        tensors = {
            name: {"type": attnd_pb2.DATA_TYPE_F32, "shape": x.shape, "data": x.tobytes()}
            for name, x in (("q", q), ("k", k), ("v", v))
        }
        request = attnd_pb2.StepRequest(
            model=self.spec.name, layer=0, request_id="once", entries=[entry], **tensors
        )
        with grpc.insecure_channel(self.server_address, [("grpc.enable_http_proxy", 0)]) as channel:
            stub = attnd_pb2_grpc.AttentionServiceStub(channel)
            stub.GetInfo(attnd_pb2.GetInfoRequest())  # Connects, so that the step is sent at once.
            first_attempt = stub.Prefill.future(request)
            time.sleep(self.rng.uniform(0, 0.003))
            if first_attempt.cancel():
                report_event("cancel")
            try:
                reply = stub.Prefill(request, timeout=LONG_TIMEOUT_SECONDS)
            except grpc.RpcError as error:
                may_have_expired = time.monotonic() - start_time > self.lease_seconds
                if error.code().name == "RESOURCE_EXHAUSTED" or may_have_expired:
                    return
                raise
        out = np.frombuffer(reply.out.data, np.float32).reshape(q.shape)
        check_output("unary", self.spec, out, compute_causal_attention(q, k, v, layer.window)[0])


def main() -> None:
    server_address, proxy_address, seed = sys.argv[1:]
    rng = random.Random(int(seed))
    while True:
        Session(server_address, proxy_address, rng).run_operations()


if __name__ == "__main__":
    main()
