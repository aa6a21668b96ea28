"""Load shedding, bounds on request memory, and clients that stop reading their replies."""

import contextlib
import signal
import subprocess
import sys
import threading

import grpc
import numpy as np
import pytest
from conftest import NO_PROXY, raises_status, wait_until
from lossy_proxy import LossyProxy
from raw_grpc import (
    F16,
    F32,
    METHOD_PREFIX,
    STATUS_NAMES,
    RawGrpcClient,
    catch_rpc_error,
    get_first_output,
)
from sample_data import ONES, create_sequence_of_sevens
from usage import MIB, read_usage

import attnd

# Querying every position of a context this long takes one core several minutes.
LONG_CONTEXT = 1 << 20


@pytest.fixture
def connect_raw(stubs):
    """A function that connects a `RawGrpcClient` with a small flow-control window."""
    options = [
        NO_PROXY,
        ("grpc.max_receive_message_length", -1),
        ("grpc.http2.bdp_probe", 0),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    with contextlib.ExitStack() as stack:
        yield lambda server: RawGrpcClient(
            stack.enter_context(grpc.insecure_channel(server.address, options)), stubs
        )


@pytest.fixture
def send_and_keep_open():
    """A request generator for a stream: it yields one request, then blocks until the test ends."""
    test_ended = threading.Event()

    def generate_requests(request):
        yield request
        test_ended.wait()

    yield generate_requests
    test_ended.set()


def get_reason(raw, error):
    return raw.pb.Reason.Name(raw.parse_error_trailer(error).faults[0].reason)


def make_query(raw, model_name, handle, position, token_count, q_heads=1, **fields):
    """Returns a step with head size 1, so a small request can cause much work or a large output."""
    entry = {"sequence": handle, "position": position, "version": 1, "tokens": token_count}
    q = {"type": F16, "shape": [token_count, q_heads, 1], "data": bytes(2 * token_count * q_heads)}
    return raw.pb.StepRequest(model=model_name, layer=0, entries=[entry], q=q, **fields)


def make_large_output_query(raw, output_mebibytes):
    raw.stub.CreateModels(raw.make_create_request("wide", q_heads=256, qk_dim=1, v_dim=2048))
    # Each token's output has 256 heads of 2,048 f16 values, which is 1 MiB.
    return make_query(raw, "wide", raw.open_sequence("wide"), 0, output_mebibytes, q_heads=256)


class BusyServer:
    """A server that is running a query that takes minutes, so that other long steps must queue."""

    def __init__(self, server, raw):
        self.server, self.raw = server, raw
        self.calls = []  # Futures of the long-running steps.
        self.forks = []  # These references keep the queried sequences from being released.
        model = attnd.connect(server.address).create_model("long", [attnd.Layer(1, 1, 1)])
        self.context = model.open_sequence()
        model.append(0, self.context, *np.ones((2, LONG_CONTEXT, 1, 1), np.float16))
        self.queue_queries(1, LONG_CONTEXT)
        # The server needs some batches to measure the throughput for its queue delay estimate.
        initial_batch_count = self.get_batch_count()
        wait_until(lambda: self.get_batch_count() > initial_batch_count + 15)

    def get_batch_count(self):
        return self.server.get_metrics()['attnd_batch_size_count{backend="cpu"}']

    def get_queued_call_count(self):
        return self.server.get_metrics()["attnd_queued_calls"]

    def make_query(self, token_count, **fields):
        """Returns a step that queries the last `token_count` positions of a new long fork."""
        self.forks.append(self.context.fork())
        handle = self.forks[-1].handle
        return make_query(self.raw, "long", handle, LONG_CONTEXT, token_count, **fields)

    def queue_queries(self, step_count, token_count):
        requests = [self.make_query(token_count) for _ in range(step_count)]
        self.calls += [self.raw.stub.Prefill.future(request) for request in requests]
        wait_until(lambda: self.get_queued_call_count() >= len(self.calls))

    def cancel_calls(self):
        assert all(call.cancel() for call in self.calls), "a step ended before it was cancelled"


@pytest.fixture
def start_busy_server(start_server, connect_raw):
    busy_servers = []

    def start(*flags):
        server = start_server("--threads=1", *flags)
        busy_servers.append(BusyServer(server, connect_raw(server)))
        return busy_servers[-1]

    yield start
    for busy in busy_servers:
        busy.server.stop()


def test_long_step_that_would_miss_its_deadline_is_shed_and_short_step_runs(start_busy_server):
    busy = start_busy_server()
    raw = busy.raw
    error = catch_rpc_error(raw.stub.Prefill, busy.make_query(LONG_CONTEXT), timeout=30)
    assert error.code().name == "RESOURCE_EXHAUSTED"
    assert get_reason(raw, error) == "REASON_QUEUE_FULL"
    assert get_first_output(raw.stub.Decode(raw.make_step(0, 7), timeout=30)) == 7
    busy.queue_queries(1, LONG_CONTEXT)  # A step with no deadline is queued.
    busy.cancel_calls()


def test_queue_time_sheds_step_only_behind_128_others(start_busy_server):
    busy = start_busy_server("--queue_time=10ms")
    busy.queue_queries(127, 20_000)
    error = catch_rpc_error(busy.raw.stub.Prefill, busy.make_query(20_000))
    assert get_reason(busy.raw, error) == "REASON_QUEUE_FULL"
    assert "behind 128 other steps, and the limit is 0.010 s" in error.details()
    busy.cancel_calls()


@pytest.mark.parametrize(
    ("queue_size", "token_count"), [("1GiB", LONG_CONTEXT), ("6MiB", 5 * LONG_CONTEXT // 8)]
)
def test_later_chunk_of_admitted_step_is_not_shed(start_busy_server, queue_size, token_count):
    busy = start_busy_server(f"--queue_size={queue_size}")
    # The chunks of one step share a request ID.
    requests = [
        {"prefill": busy.make_query(1, request_id="first")},
        {"prefill": busy.make_query(token_count, request_id="first"), "timeout_us": 1_000_000},
        {"prefill": busy.make_query(token_count, request_id="second"), "timeout_us": 20_000_000},
    ]
    replies = busy.raw.stub.Stream(busy.raw.pb.StreamRequest(**fields) for fields in requests)
    statuses = [STATUS_NAMES[reply.error.code] for reply in replies]
    assert statuses == ["OK", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"]


def test_request_memory_is_reserved_before_it_is_allocated(start_busy_server):
    busy = start_busy_server("--queue_size=16MiB")
    raw, pb = busy.raw, busy.raw.pb
    layer = {"q_heads": 1, "kv_heads": 1, "qk_dim": 1}
    models = [
        {"name": f"m{index}", "kv_type": F32, "layers": [layer], "layer_count": 512}
        for index in range(1000)
    ]
    query_with_key_offset = busy.make_query(LONG_CONTEXT)
    query_with_key_offset.entries[0].key_offset = 1
    q = {"type": F16, "shape": [1, LONG_CONTEXT, 1, 1], "data": bytes(2 * LONG_CONTEXT)}
    kv = {"type": F16, "shape": [1, 1, 1, 1], "data": bytes(2)}
    empty_entries = b"\x1a\x00" * 1_000_000  # A serialized StepRequest.
    initial_peak_bytes = read_usage(busy.server.process.pid).peak_resident_bytes
    for rpc, request in [
        (raw.channel.unary_unary(METHOD_PREFIX + "Prefill"), empty_entries),
        (raw.stub.Prefill, make_large_output_query(raw, 200)),
        (raw.stub.Prefill, query_with_key_offset),
        (raw.stub.Attention, pb.AttentionRequest(q=q, k=kv, v=kv)),
        (raw.stub.CreateModels, pb.CreateModelsRequest(models=models)),
    ]:
        error = catch_rpc_error(rpc, request)
        assert get_reason(raw, error) == "REASON_QUEUE_FULL"
        assert "needs" in error.details()
    assert read_usage(busy.server.process.pid).peak_resident_bytes < initial_peak_bytes + 24 * MIB
    busy.cancel_calls()


def test_step_pipelined_behind_request_shed_before_parsing_is_shed_too(start_busy_server):
    raw = start_busy_server("--queue_size=8MiB").raw
    large_q = {"type": F32, "shape": [LONG_CONTEXT, 1, 4], "data": bytes(16 * LONG_CONTEXT)}
    requests = [
        {"prefill": raw.make_step(0, 1, q=large_q), "replies_read": 0},
        {"decode": raw.make_step(0, 100), "replies_read": 0},
        {"decode": raw.make_step(0, 7), "replies_read": 2},
    ]
    large_reply, pipelined_reply, later_reply = raw.stub.Stream(
        raw.pb.StreamRequest(**fields) for fields in requests
    )
    for reply in (large_reply, pipelined_reply):
        assert reply.error.faults[0].reason == raw.pb.REASON_QUEUE_FULL
    assert get_first_output(later_reply.step) == 7


def test_client_fails_large_calls_locally_for_a_time_after_one_is_shed(start_busy_server):
    client = attnd.connect(start_busy_server("--queue_size=8MiB").server.address)
    large = np.ones((1, 1 << 17, 1, 16), np.float32)
    small = large[:, :1]

    def get_rejection_message():
        with raises_status("RESOURCE_EXHAUSTED") as caught:
            client.attention(large, large, large)
        assert caught.value.faults[0].reason == "QUEUE_FULL"
        return caught.value.message

    wait_until(lambda: "has just rejected" in get_rejection_message())
    assert (client.attention(small, small, small) == 1).all()
    wait_until(lambda: "has just rejected" not in get_rejection_message())


def test_step_is_rolled_back_if_its_reply_is_lost_and_its_retry_is_shed(start_busy_server):
    busy = start_busy_server("--queue_size=8MiB")

    class ReplyDroppingProxy(LossyProxy):
        """On the first step output, fills the server's queue and drops the connection."""

        mean_connection_bytes = 1 << 60

        def filter_response(self, data):
            if len(data) > 1000 and len(busy.calls) == 1:
                busy.queue_queries(1, 15 * LONG_CONTEXT // 16)
                raise ConnectionError
            return data

    proxy = ReplyDroppingProxy(busy.server.address, seed=1)
    model = attnd.connect(proxy.address, shared_memory=False).get_model("m")
    qkv = np.ones((8192, 1, 4), np.float32)
    with model.open_sequence() as sequence:
        with raises_status("UNAVAILABLE"):
            model.prefill(0, sequence, qkv, qkv, qkv)
        busy.cancel_calls()
        wait_until(lambda: busy.get_queued_call_count() == 0)
        assert (model.prefill(0, sequence, ONES, ONES, 7 * ONES) == 7).all()


def test_call_larger_than_queue_size_runs_when_alone(start_server, connect_raw):
    raw = connect_raw(start_server("--queue_size=1MiB"))
    assert len(raw.stub.Prefill(make_large_output_query(raw, 8)).out.data) == 8 * MIB


def test_client_that_stops_reading_does_not_block_others(
    start_server, connect_raw, send_and_keep_open
):
    server = start_server("--queue_size=32MiB")
    non_reader, other = connect_raw(server), connect_raw(server)
    request = make_large_output_query(other, 16)
    initial_peak_bytes = read_usage(server.process.pid).peak_resident_bytes

    def count_finished_calls():
        names = ("attnd_request_seconds_count", "attnd_errors_total")
        return sum(value for name, value in server.get_metrics().items() if name.startswith(names))

    streams = []
    for position in range(40):  # The unread replies would total 640 MiB.
        finished_count = count_finished_calls()
        requests = send_and_keep_open(non_reader.pb.StreamRequest(prefill=request))
        streams.append(non_reader.stub.Stream(requests))
        wait_until(lambda previous=finished_count: count_finished_calls() > previous)
        assert get_first_output(other.stub.Decode(other.make_step(position, 7))) == pytest.approx(7)
    wait_until(lambda: other.stub.Prefill.future(request).exception() is None)
    assert read_usage(server.process.pid).peak_resident_bytes < initial_peak_bytes + 96 * MIB
    assert catch_rpc_error(next, streams[0]).code().name == "CANCELLED"


# Keeps steps with large outputs in flight, and prints a line after submitting each group of them.
PREFILL_LOOP_PROGRAM = """
import sys, numpy as np, attnd
client = attnd.connect(sys.argv[1], shared_memory=sys.argv[2] == "shared")
model = client.create_model("suspended", [attnd.Layer(8, 1, 16, 2048)])
q, k, v = (np.ones((500, *shape), np.float32) for shape in [(8, 16), (1, 16), (1, 2048)])
while True:
    steps = [model.prefill(0, model.open_sequence(), q, k, v, wait=False) for _ in range(4)]
    print(flush=True)
"""


@pytest.mark.parametrize("transport", ["shared", "grpc"])
def test_suspended_client_does_not_block_others(start_server, connect_raw, transport):
    server = start_server("--queue_size=32MiB")
    raw = connect_raw(server)
    command = [sys.executable, "-c", PREFILL_LOOP_PROGRAM, server.address, transport]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client_process:
        try:
            client_process.stdout.readline()
            wait_until(lambda: server.get_metrics()["attnd_queued_calls"] > 0)
            client_process.send_signal(signal.SIGSTOP)
            raw.assert_sequence_is_empty_and_usable()
            assert len(raw.stub.Prefill(make_large_output_query(raw, 16)).out.data) == 16 * MIB
        finally:
            client_process.kill()


def test_server_at_its_call_limit_still_renews_and_releases(start_busy_server):
    busy = start_busy_server("--shared_memory=off", "--lease=1h", "--queue_time=24h")
    server, raw = busy.server, busy.raw
    sequence = attnd.connect(server.address).get_model("m").open_sequence()
    # These requests wait behind the long step on their sequence, and evict every idle stream.
    request = make_query(raw, "long", busy.forks[0].handle, LONG_CONTEXT, 1)

    def try_to_fill_call_slots():
        busy.calls = [call for call in busy.calls if not call.done()]
        busy.calls += [raw.stub.Prefill.future(request) for _ in range(1024 - len(busy.calls))]
        return busy.get_queued_call_count() >= 1024

    wait_until(try_to_fill_call_slots)
    error = catch_rpc_error(raw.stub.Decode, raw.make_step(0, 1))
    assert get_reason(raw, error) == "REASON_QUEUE_FULL"
    with raises_status("RESOURCE_EXHAUSTED", "1024 open calls") as caught:
        attnd.connect(server.address).get_model("m").open_sequence()
    assert caught.value.faults[0].reason == "QUEUE_FULL"
    raw.stub.RenewSequences(raw.pb.SequencesRequest(sequences=[raw.handle]))
    sequence_count = raw.stub.GetInfo(raw.pb.GetInfoRequest()).sequences
    sequence.release()
    assert raw.stub.GetInfo(raw.pb.GetInfoRequest()).sequences == sequence_count - 1
    busy.cancel_calls()
    wait_until(lambda: raw.stub.Decode.future(raw.make_step(0, 1)).exception() is None)


def test_shared_memory_total_bounds_all_clients_together(start_server):
    server = start_server("--shared_memory_size=16MiB", "--shared_memory_total=24MiB")

    def count_grpc_fallbacks():
        return server.get_metrics()['attnd_errors_total{code="OUT_OF_RANGE"}']

    def connect_and_use_region(mebibytes):
        client = attnd.connect(server.address)
        model, sequence = create_sequence_of_sevens(client)
        q, out = (client.empty((mebibytes * MIB // 32, 1, 4), "f32") for _ in range(2))
        q[...] = 0
        assert (model.query(0, sequence, q, out=out)[-1] == 7).all()
        assert (model.query(0, sequence, ONES) == 7).all()
        return client

    def can_use_large_region():
        fallback_count = count_grpc_fallbacks()
        connect_and_use_region(14)
        return count_grpc_fallbacks() == fallback_count

    clients = [connect_and_use_region(mebibytes) for mebibytes in (14, 2, 2)]
    assert count_grpc_fallbacks() == 0
    clients += [connect_and_use_region(14) for _ in range(4)]
    assert count_grpc_fallbacks() >= 4
    assert read_usage(server.process.pid).shared_memory_bytes <= 24 * MIB + len(clients) * MIB // 2

    clients.clear()
    wait_until(lambda: read_usage(server.process.pid).shared_memory_bytes == 0)
    wait_until(can_use_large_region)
