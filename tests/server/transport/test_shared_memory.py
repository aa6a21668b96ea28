"""The shared-memory transport with invalid requests, killed clients, timeouts and crashes."""

import concurrent.futures
import os
import random
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import grpc
import pytest
from conftest import NO_PROXY, raises_status, wait_until
from raw_grpc import F32, STATUS_NAMES
from raw_shared_memory import (
    HEADER_OFFSET,
    MESSAGE_OFFSET,
    SLOT_BYTES,
    RawShmClient,
    perform_handshake,
    request_offer,
)
from sample_data import ONES, TINY_LAYER, create_sequence_of_sevens
from usage import read_thread_files, read_usage

import attnd

REGION_BYTES = 1 << 20
TOKENS = {name: f"{name}-secret-0123456789" for name in ("ada", "bob")}


def make_query(sequence, token_count=1, q_place=None, **output_places):
    """Returns the fields of a StreamRequest whose Q and outputs are in the shared region."""
    entry = {"sequence": sequence.handle, "position": 1, "version": 1, "tokens": token_count}
    q = {"type": F32, "shape": [token_count, 1, 4], "place": q_place or {"offset": 0}}
    step = {"model": "m", "layer": 0, "entries": [entry], "q": q}
    step["return_lse"] = "lse_place" in output_places
    return {"decode": step, "out_place": {"offset": 64}} | output_places


def test_tensor_locations_are_bounds_checked_and_region_cannot_be_resized(start_server, stubs):
    server = start_server(f"--shared_memory_size={REGION_BYTES}")
    _, sequence = create_sequence_of_sevens(attnd.connect(server.address))
    raw = RawShmClient(server, stubs)
    for descriptor in raw.descriptors:
        for size in (0, 2 * REGION_BYTES):
            with pytest.raises(PermissionError):
                os.ftruncate(descriptor, size)

    def get_error_message(fields):
        return raw.send_request(**fields).error.message

    offsets = (-4, 2, REGION_BYTES - 12, REGION_BYTES, 2**63 - 4)
    strides = (-4, REGION_BYTES // 4 - 3, 2**62, 2**63 - 1)
    invalid_locations = [{"offset": offset} for offset in offsets]
    invalid_locations += [{"token_stride": stride} for stride in strides]
    for location in invalid_locations:
        for override in ({"q_place": location}, {"out_place": location}):
            message = get_error_message(make_query(sequence, 2, **override))
            assert "within the region's 1048576 bytes" in message, override
    for fields in (
        make_query(sequence, 2, lse_place={"offset": REGION_BYTES - 4}),
        make_query(sequence, token_count=REGION_BYTES),
    ):
        assert "within the region" in get_error_message(fields)
    assert "out_place is missing" in get_error_message({"decode": make_query(sequence)["decode"]})
    assert raw.send_bytes(b"", declared_size=2**32 - 1).HasField("error")

    last_location = {"offset": REGION_BYTES - 16}
    fields = make_query(sequence, q_place=last_location, out_place=last_location)
    assert raw.send_request(**fields).HasField("step")
    assert struct.unpack_from("4f", raw.region, REGION_BYTES - 16) == (7, 7, 7, 7)
    request = stubs.messages.StreamRequest(**make_query(sequence))
    with grpc.insecure_channel(server.address, [NO_PROXY]) as channel:
        (grpc_reply,) = stubs.services.AttentionServiceStub(channel).Stream(iter([request]))
    assert "only on a shared-memory connection" in grpc_reply.error.message


def test_client_that_corrupts_its_buffers_does_not_affect_others(start_server, stubs):
    server = start_server(f"--shared_memory_size={REGION_BYTES}")
    client = attnd.connect(server.address)
    model, sequence = create_sequence_of_sevens(client)
    raw = RawShmClient(server, stubs)
    rng = random.Random(1)
    # The requests name another sequence, since a corrupted request may be a valid change to it.
    fields = make_query(create_sequence_of_sevens(client)[1])
    message = stubs.messages.StreamRequest(**fields).SerializeToString()
    for _ in range(2000):
        raw.buffer[MESSAGE_OFFSET : MESSAGE_OFFSET + len(message)] = message
        raw.buffer[MESSAGE_OFFSET + rng.randrange(len(message))] = rng.randrange(256)
        declared_size = rng.choice([len(message), rng.getrandbits(32)])
        struct.pack_into("2I", raw.buffer, HEADER_OFFSET, rng.getrandbits(32), declared_size)
        raw.buffer[SLOT_BYTES : SLOT_BYTES + MESSAGE_OFFSET] = rng.randbytes(MESSAGE_OFFSET)
        raw.region[:128] = rng.randbytes(128)
        raw.wake_server()  # This client never reads the wake-up bytes that the server sends back.
        assert (model.query(0, sequence, ONES) == 7).all()
    assert server.get_metrics()['attnd_errors_total{code="INVALID_ARGUMENT"}'] > 0


def test_connection_requires_valid_nonce_and_acts_only_as_its_tenant(start_server, stubs, tmp_path):
    token_file = tmp_path / "tokens"
    token_file.write_text("".join(f"{name} {token}\n" for name, token in TOKENS.items()))
    server = start_server(f"--tokens={token_file}")
    ada, bob = (attnd.connect(server.address, token=token) for token in TOKENS.values())
    model, sequence = create_sequence_of_sevens(ada)
    create_sequence_of_sevens(bob)
    offer = request_offer(server, stubs, TOKENS["ada"])
    for invalid_nonce in ("!", offer.ticket[:-1], offer.proof, TOKENS["ada"]):
        assert perform_handshake(offer, invalid_nonce)[1:] == ("", [])

    raw_bob = RawShmClient(server, stubs, TOKENS["bob"])
    handles = {"sequences": [sequence.handle]}
    entry = {"sequence": sequence.handle}
    query = make_query(sequence)
    for fields in [
        query,
        {"prefill": query["decode"], "out_place": query["out_place"]},
        {"fork": handles},
        {"get": handles},
        {"truncate": {"entries": [entry | {"version": 1, "length": 0}]}},
        {"extend": {"entries": [entry | {"version": 1, "ids": [1]}]}},
        {"reserve": {"entries": [entry | {"tokens": 1}]}},
    ]:
        error = raw_bob.send_request(**fields).error
        assert error.faults[0].reason == stubs.messages.REASON_UNKNOWN_HANDLE
    raw_bob.send_request(release=handles)
    assert (model.query(0, sequence, ONES) == 7).all()

    # Revoking Bob's token fails his next request and closes his connection.
    token_file.with_suffix(".new").write_text(f"ada {TOKENS['ada']}")
    token_file.with_suffix(".new").rename(token_file)
    wait_until(
        lambda: STATUS_NAMES[raw_bob.send_request(renew=handles).error.code] == "UNAUTHENTICATED"
    )
    with pytest.raises((BrokenPipeError, ConnectionResetError)):
        wait_until(raw_bob.wake_server)  # It returns None, so this repeats until it raises.


# Prints a line once it has connected, and then makes calls until it is killed.
STEP_LOOP_PROGRAM = """
import sys, numpy as np, attnd
client = attnd.connect(sys.argv[1], shared_memory=sys.argv[2] == "shared")
model = client.create_model("killed", [attnd.Layer(8, 2, 64)], "f32")
q, kv = client.empty((3000, 8, 64), "f32"), np.ones((3000, 2, 64), np.float32)
q[...] = 0
print(flush=True)
while True:
    prefill_sequence, decode_sequence = model.open_sequence(), model.open_sequence()
    pending_prefill = model.prefill(0, prefill_sequence, q, kv, kv, wait=False)
    for _ in range(20):
        model.decode(0, decode_sequence, q[:1], kv[:1], kv[:1])
        decode_sequence = decode_sequence.fork()
"""


def count_resources(server):
    pid = server.process.pid
    thread_names = read_thread_files(pid, "comm")
    return {
        "mappings": Path(f"/proc/{pid}/maps").read_text().count("memfd:attnd"),
        "connection_threads": thread_names.count("attnd-shm"),
        "call_threads": thread_names.count("attnd-call"),
        "descriptors": read_usage(pid).descriptor_count,
    }


@pytest.mark.parametrize("transport", ["shared", "grpc"])
def test_killed_clients_leak_no_server_resources(start_server, transport):
    server = start_server("--lease=1s")
    assert server.run_attnctl("info").returncode == 0
    wait_until(lambda: count_resources(server)["connection_threads"] == 0)
    # An idle server keeps three call threads.
    max_counts = count_resources(server) | {"mappings": 0, "call_threads": 3}
    rng = random.Random(2)
    for round_index in range(12):
        command = [sys.executable, "-c", STEP_LOOP_PROGRAM, server.address, transport]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as client_process:
            try:
                if round_index % 3:  # Every third client is killed while it starts or connects.
                    client_process.stdout.readline()
                    assert transport == "grpc" or min(count_resources(server).values()) > 0
                time.sleep(rng.uniform(0, 0.2))
            finally:
                client_process.kill()
    wait_until(lambda: server.get_metrics()["attnd_expired_sequences_total"] > 0)
    wait_until(lambda: server.get_metrics()["attnd_pages_used"] == 0)
    wait_until(
        lambda: all(count <= max_counts[name] for name, count in count_resources(server).items()),
        timeout=60,
    )


def test_idle_connection_keeps_no_thread_spinning(server, client):
    create_sequence_of_sevens(client)
    assert client.shares_memory
    # Thread state S means sleeping.
    wait_until(
        lambda: all(") S " in stat for stat in read_thread_files(server.process.pid, "stat"))
    )


def test_server_killed_during_call_returns_unavailable(start_server):
    server = start_server()
    client = attnd.connect(server.address, timeout=3600)
    model, sequence = create_sequence_of_sevens(client)
    q = client.empty((1, 1, 4), "f32")
    q[...] = 5
    with server.suspend(), concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(model.query, 0, sequence, q)
        time.sleep(0.1)
        server.stop()
        assert call.exception(60).code == "UNAVAILABLE"
    assert (q == 5).all()


def test_timed_out_call_does_not_write_to_client_tensors_later(server):
    client = attnd.connect(server.address, timeout=1)
    model, sequence = create_sequence_of_sevens(client)
    out = client.empty((1, 1, 4), "f32")
    with server.suspend():
        with raises_status("DEADLINE_EXCEEDED"):
            model.query(0, sequence, ONES, out=out)
        out[...] = 3
        later_tensor = client.empty((1, 1, 4), "f32")
        later_tensor[...] = 3
    assert (model.query(0, sequence, ONES) == 7).all()
    assert (out == 3).all()
    assert (later_tensor == 3).all()
    assert client.shares_memory


def test_inputs_overwritten_after_timeout_do_not_reach_prefix_cache(server):
    client = attnd.connect(server.address, timeout=1)
    model = client.create_model("cached", [TINY_LAYER], fingerprint="weights")
    token_ids = list(range(65))
    sequence = model.open_sequence(token_ids)
    kv = client.empty((64, 1, 4), "f32")
    kv[...] = 7
    with server.suspend():
        with raises_status("DEADLINE_EXCEEDED"):
            model.append(0, sequence, kv, kv)
        kv[...] = 3
    reader_model = attnd.connect(server.address).get_model("cached")
    wait_until(lambda: reader_model.match_prefix(token_ids) == 64)
    assert (reader_model.query(0, reader_model.open_sequence(token_ids), ONES) == 7).all()


def test_call_too_large_for_shared_memory_falls_back_to_grpc(start_server):
    client = attnd.connect(start_server(f"--shared_memory_size={REGION_BYTES}").address)
    model, sequence = create_sequence_of_sevens(client)
    q = client.empty((REGION_BYTES, 1, 4), "f32")
    q[...] = 0
    assert (model.query(0, sequence, q)[-2:, 0, 0] == [0, 7]).all()
    # A request with this many entries exceeds the message slot.
    forks = [sequence.fork() for _ in range(7000)]
    assert (model.query(0, forks, q[:7000]) == 7).all()


def test_socket_file_is_replaced_after_crash_and_client_falls_back_without_it(
    start_server, tmp_path
):
    path = tmp_path / "memory"
    start_server(f"--shared_memory={path}").stop()
    server = start_server(f"--shared_memory={path}")
    with pytest.raises(AssertionError, match="in use"):
        start_server(f"--shared_memory={path}")
    assert attnd.connect(server.address).shares_memory
    path.unlink()
    assert not attnd.connect(server.address).shares_memory

    # Another listener at that path does not know the server's nonce, so the client rejects it.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as fake_server:
        fake_server.bind(str(path))
        fake_server.listen()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            shares_memory = pool.submit(lambda: attnd.connect(server.address).shares_memory)
            connection, _ = fake_server.accept()
            descriptor = os.memfd_create("fake")
            os.ftruncate(descriptor, 2 * SLOT_BYTES)
            socket.send_fds(connection, [connection.recv(64)], [descriptor, descriptor])
            assert not shares_memory.result()
