"""The `flood` case of overload.py: 1,000 streams send continuously and never read a reply.

It checks that the server's memory stays bounded, and that a normal client is still served.
"""

import collections
import itertools
import time
from pathlib import Path

import grpc
import numpy as np
from conftest import NO_PROXY, Server, generate_stubs
from usage import MIB, read_usage

import attnd

CONNECTION_COUNT = 10
STREAMS_PER_CONNECTION = 100
DURATION_SECONDS = 12
# The bound on memory beyond the cache in docs/operations/memory.md, for the default --queue_size.
MAX_OVERHEAD_BYTES = 3328 * MIB
MAX_STEP_SECONDS = 3


def run_flood(server: Server, stub_directory: Path) -> bool:
    """Prints the results, and returns whether the server met the targets."""
    pb = generate_stubs(stub_directory).messages
    client = attnd.connect(server.address, shared_memory=False)
    model = client.create_model("flood", [attnd.Layer(16, 1, 64, 128)])
    cache_bytes = client.info().cache_bytes
    probe_sequence, kv = model.open_sequence(), np.ones((1, 1, 192), np.float32)
    model.append(0, probe_sequence, kv[..., :64], kv[..., 64:])
    # The flood queries an empty sequence: 1 MiB of request and 2 MiB of reply, with no computation.
    empty_sequence = model.open_sequence()
    entry = {"sequence": empty_sequence.handle, "position": 0, "version": 1, "tokens": 256}
    q = {"type": pb.DATA_TYPE_F32, "shape": [256, 16, 64], "data": bytes(MIB)}
    step = {"model": "flood", "layer": 0, "entries": [entry], "q": q}
    request = pb.StreamRequest(prefill=step).SerializeToString()
    options = [
        NO_PROXY,
        # With the probe, gRPC would widen the flow-control window and buffer the unread replies.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    channels = [grpc.insecure_channel(server.address, options) for _ in range(CONNECTION_COUNT)]
    streams = [
        channel.stream_stream("/attnd.v1.AttentionService/Stream")(itertools.repeat(request))
        for channel in channels
        for _ in range(STREAMS_PER_CONNECTION)
    ]
    status_counts: collections.Counter[str] = collections.Counter()
    end_time = time.monotonic() + DURATION_SECONDS
    slowest_seconds = 0.0
    while (start_time := time.monotonic()) < end_time:
        try:
            model.query(0, probe_sequence, np.ones((1, 16, 64), np.float32))
            status_counts["OK"] += 1
        except attnd.Error as error:
            status_counts[error.code] += 1
        slowest_seconds = max(slowest_seconds, time.monotonic() - start_time)
        time.sleep(0.01)
    overhead_bytes = read_usage(server.process.pid).peak_resident_bytes - cache_bytes
    for stream in streams:
        stream.cancel()
    for channel in channels:
        channel.close()
    print(
        f"\nWith {len(streams):,} streams, peak memory was {overhead_bytes / MIB:,.0f} MiB "
        f"beyond the cache (bound: {MAX_OVERHEAD_BYTES / MIB:,.0f} MiB). A normal client's steps "
        f"had the statuses {dict(status_counts)}, and the slowest took {slowest_seconds:.1f} s."
    )
    # UNAVAILABLE is allowed, because gRPC ends streams of any client when its buffers are full.
    has_expected_statuses = set(status_counts) - {"UNAVAILABLE"} == {"OK"}
    return (
        has_expected_statuses
        and slowest_seconds <= MAX_STEP_SECONDS
        and overhead_bytes <= MAX_OVERHEAD_BYTES
    )
