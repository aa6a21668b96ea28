"""The server's connections and streams, and exhaustion of file descriptors or address space."""

import asyncio
import contextlib
import re
import resource
import socket
import struct
import subprocess
import time
from pathlib import Path

import grpc
import numpy as np
import pytest
from conftest import (
    BIN,
    DEFAULT_FLAGS,
    NO_PROXY,
    assert_program_failed,
    raises_status,
    wait_until,
)
from google.protobuf import descriptor_pb2, empty_pb2, unknown_fields
from raw_grpc import METHOD_PREFIX, NOT_SERVING, SERVING
from sample_data import ONES, create_sequence_of_sevens
from usage import MIB, read_usage

import attnd

# HTTP/2 frame types and flags.
SETTINGS_FRAME, PING_FRAME, GOAWAY_FRAME = 4, 6, 7
ACK_FLAG = 1


def open_connection(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=30)


def test_pings_without_calls_do_not_close_connection(reused_server):
    def send_frame(frame_type, payload=b""):
        header = len(payload).to_bytes(3) + struct.pack(">BBI", frame_type, 0, 0)
        connection.sendall(header + payload)

    def read_until_ping_ack():
        while True:
            header = reader.read(9)
            reader.read(int.from_bytes(header[:3]))
            assert header[3] != GOAWAY_FRAME
            if header[3:5] == bytes([PING_FRAME, ACK_FLAG]):
                return

    with open_connection(reused_server.address) as connection, connection.makefile("rb") as reader:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        send_frame(SETTINGS_FRAME)
        for ping_index in range(5):  # By default, gRPC disconnects at the fourth ping.
            if ping_index > 0:
                time.sleep(0.3)
            send_frame(PING_FRAME, payload=bytes(8))
            read_until_ping_ack()


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_lists_and_describes_services(channel, version):
    # The field numbers of ServerReflectionRequest and of the matching ServerReflectionResponse.
    list_services, find_symbol, find_symbol_error = (7, 6), (4, 4), (4, 7)

    def get_field_values(message, field_number):
        fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
        return [field.data for field in fields if field.field_number == field_number]

    def send_request(request_field, response_field, argument=b""):
        """Returns the values of field 1 of the response's body."""
        method = f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        request = bytes([request_field << 3 | 2, len(argument)]) + argument
        (response,) = channel.stream_stream(method)(iter([request]), timeout=30)
        (body,) = get_field_values(response, response_field)
        return get_field_values(body, 1)

    names = [get_field_values(service, 1)[0] for service in send_request(*list_services)]
    assert {b"attnd.v1.AttentionService", b"grpc.health.v1.Health"} < set(names)
    for name in names:
        file = descriptor_pb2.FileDescriptorProto.FromString(send_request(*find_symbol, name)[0])
        assert f"{file.package}.{file.service[0].name}" == name.decode()
    error_codes = send_request(*find_symbol_error, b"absent.Symbol")
    assert error_codes == [grpc.StatusCode.NOT_FOUND.value[0]]


def test_idle_streams_are_evicted_to_admit_new_calls(start_server):
    server = start_server("--shared_memory=off")
    model, sequence = create_sequence_of_sevens(attnd.connect(server.address))

    async def fill_slots_and_connect():
        async with grpc.aio.insecure_channel(server.address, [NO_PROXY]) as channel:
            open_stream = channel.stream_stream(METHOD_PREFIX + "Stream")
            streams = [open_stream(timeout=120) for _ in range(1023)]
            await asyncio.gather(*(stream.write(b"") for stream in streams))
            await asyncio.gather(*(stream.read() for stream in streams))
            await asyncio.sleep(0.1)  # Only a stream that has been idle this long is evicted.
            # The new client evicts the first client's stream, whose replacement evicts another.
            new_model, new_sequence = create_sequence_of_sevens(attnd.connect(server.address))
            assert new_model.query(0, new_sequence, ONES)[0, 0, 0] == 7
            assert model.query(0, sequence, ONES)[0, 0, 0] == 7
            status_tasks = [asyncio.create_task(stream.code()) for stream in streams]
            done_tasks, _ = await asyncio.wait(status_tasks, return_when=asyncio.FIRST_COMPLETED)
            assert {task.result().name for task in done_tasks} == {"UNAVAILABLE"}
            assert len(done_tasks) < 10

    asyncio.run(fill_slots_and_connect())


def test_server_recovers_from_file_descriptor_exhaustion(start_server):
    program = ("prlimit", "--nofile=128:128", BIN / "attnd")
    server = start_server("--health_listen=127.0.0.1:0", program=program)
    health_address = re.search(r"health on (\S+)", server.read_log())[1]
    model, sequence = create_sequence_of_sevens(attnd.connect(server.address))

    def check_health():
        options = [NO_PROXY, ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(health_address, options) as channel:
            return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30)

    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(open_connection(server.address)) for _ in range(128)]
        assert connections[-1].recv(1) == b""
        assert check_health() == NOT_SERVING
        assert model.query(0, sequence, ONES)[0, 0, 0] == 7
        assert server.get_metrics()["attnd_sequences"] == 1
        # The health port may use the reserved descriptors. Exhausting those makes accept() fail.
        for _ in range(40):
            stack.enter_context(open_connection(health_address))
        wait_until(lambda: read_usage(server.process.pid).descriptor_count == 128)
    wait_until(lambda: check_health() == SERVING)
    assert attnd.connect(server.address).shares_memory
    assert server.read_log().count("rejecting new connections") >= 1


@pytest.mark.parametrize(
    ("limit", "status_field"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]
)
def test_call_that_would_exhaust_address_space_does_not_affect_others(
    start_server, limit, status_field
):
    server = start_server("--threads=1")

    def limit_free_address_space(mebibytes):
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        used_bytes = int(re.search(rf"{status_field}:\s+(\d+)", status)[1]) << 10
        resource.prlimit(server.process.pid, limit, (used_bytes + mebibytes * MIB,) * 2)

    # Each client's region has 1 GiB, of which the server maps only the part in use.
    limit_free_address_space(800)
    clients = [attnd.connect(server.address, shared_memory=index > 0) for index in range(4)]
    models_and_sequences = [create_sequence_of_sevens(client) for client in clients]
    assert [client.shares_memory for client in clients] == [False, True, True, True]

    limit_free_address_space(200)
    q = np.ones((1, 240, 256, 1), np.float16)  # The output has 240 MiB.
    k, v = np.ones((1, 1, 1, 1), np.float16), np.ones((1, 1, 1, 2048), np.float16)
    with raises_status("RESOURCE_EXHAUSTED", "address space"):
        clients[0].attention(q, k, v)
    for model, sequence in models_and_sequences:
        assert model.query(0, sequence, ONES)[0, 0, 0] == 7
        assert sequence.fork().length() == 1


def test_insufficient_address_space_fails_startup():
    command = ["prlimit", f"--data={1400 * MIB}", BIN / "attnd", *DEFAULT_FLAGS, "--threads=1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert_program_failed(result, "RLIMIT_DATA leaves")
