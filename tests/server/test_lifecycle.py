"""The server's shutdown, health port and logging."""

import concurrent.futures
import json
import os
import re
import socket
import subprocess
import time

import grpc
import numpy as np
import pytest
from conftest import BIN, NO_PROXY, raises_status, run_program, wait_until
from raw_grpc import NOT_SERVING, SERVING

import attnd


def is_unavailable(client):
    try:
        client.info()
    except attnd.Error as error:
        return error.code == "UNAVAILABLE"
    return False


# On the reference backend, the first call takes about a second, and the second over a minute.
@pytest.mark.parametrize(("shutdown_timeout", "token_count"), [("10m", 1200), ("0s", 12_000)])
def test_sigterm_lets_running_calls_finish_until_shutdown_timeout(
    start_server, shutdown_timeout, token_count
):
    server = start_server("--backend=reference", f"--shutdown_timeout={shutdown_timeout}")
    client = attnd.connect(server.address, timeout=600)
    q, kv = (np.ones((1, token_count, head_count, 32), np.float32) for head_count in (16, 1))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(client.attention, q, kv, kv)
        wait_until(lambda: server.get_metrics()['attnd_batch_size_count{backend="reference"}'] > 0)
        server.process.terminate()
        if shutdown_timeout == "0s":
            assert call.exception().code == "UNAVAILABLE"
        else:
            wait_until(lambda: "stopping" in server.read_log() and is_unavailable(client))
            assert (call.result() == 1).all()
    assert server.process.wait(60) == 0
    assert ("cancelling" in server.read_log()) == (shutdown_timeout == "0s")


def test_sigterm_stops_server_with_open_stream(start_server):
    server = start_server()
    model = attnd.connect(server.address).create_model("m", [attnd.Layer(1, 1, 1)])
    sequence = model.open_sequence()
    server.process.terminate()
    assert server.process.wait(30) == 0
    with pytest.raises(attnd.Error, match="UNAVAILABLE"):
        sequence.fork()


def test_json_log_includes_grpc_messages_and_has_one_line_per_entry():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address_in_use = f"127.0.0.1:{listener.getsockname()[1]}"
        attnd_command = [BIN / "attnd", "--backend=cpu", "--cache_size=1MiB", "--log_format=json"]
        failing_commands = [
            [*attnd_command, "--listen=127.0.0.1:0", f"--health_listen={address_in_use}"],
            [*attnd_command, f"--listen={address_in_use}", b'--models=a"\n\xff.json'],
        ]
        options = {"capture_output": True, "env": os.environ | {"GRPC_VERBOSITY": "debug"}}
        logs = [
            subprocess.run(command, timeout=30, **options).stderr for command in failing_commands
        ]
    entries = [json.loads(line) for log in logs for line in log.splitlines()]
    assert {frozenset(entry) for entry in entries} == {frozenset(["time", "level", "message"])}
    errors = [entry["message"] for entry in entries if entry["level"] == "error"]
    assert [error.split()[0] for error in errors] == ["cannot", "model"]
    assert any(entry["message"].startswith("gRPC: ") for entry in entries)


def test_log_has_new_models_and_rate_limited_call_failures(start_server, tmp_path):
    (tmp_path / "tokens").write_text("ada 0123456789abcdef")
    server = start_server(f"--tokens={tmp_path}/tokens")
    client = attnd.connect(server.address, token="0123456789abcdef")
    sequence = client.create_model("m", [attnd.Layer(1, 1, 1)]).open_sequence()
    start_time = time.monotonic()
    for _ in range(200):
        with raises_status("NOT_FOUND"):
            client.get_model("absent\n")
    elapsed_seconds = time.monotonic() - start_time
    with raises_status("RESOURCE_EXHAUSTED"):
        sequence.reserve(2**30)
    log = server.read_log()
    assert 'created model "m" for tenant "ada": 1 layers in bf16' in log
    entry = 'GetModels failed for tenant "ada" with NOT_FOUND: '
    assert 20 <= log.count(entry) <= 21 + elapsed_seconds
    assert 'reserve failed for tenant "ada" with RESOURCE_EXHAUSTED: ' in log
    assert all(line.startswith("[") for line in log.splitlines())


def test_health_port_serves_only_health_and_reports_shutdown(start_server, tmp_path):
    (tmp_path / "tokens").write_text("ada 0123456789abcdef")
    server = start_server("--health_listen=127.0.0.1:0", f"--tokens={tmp_path}/tokens")
    health_address = re.search(r"health on (\S+)", server.read_log())[1]

    def run_on_health_port(command):
        return run_program("attnctl", f"--server={health_address}", command)

    assert run_on_health_port("health").stdout == server.run_attnctl("health").stdout == "SERVING\n"
    assert run_on_health_port("info").returncode == 1
    with grpc.insecure_channel(health_address, [NO_PROXY]) as channel:
        statuses = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"", timeout=30)
        assert next(statuses) == SERVING
        server.process.terminate()
        assert next(statuses) == NOT_SERVING
        assert run_on_health_port("health").returncode == 1
