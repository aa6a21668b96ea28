"""The client's recovery from server restarts, broken connections and Ctrl-C."""

import asyncio
import contextlib
import signal
import socket
import struct
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import Server, expect_interrupt, raises_status, wait_until

import attnd

LAYERS = [attnd.Layer(1, 1, 16)]
ONES = np.ones((1, 1, 16), np.float32)
# This timeout exceeds pytest's, so a call that waits for it fails the test.
NO_TIMEOUT = 3600
# The client's minimum delay between two connection attempts.
RECONNECT_INTERVAL_SECONDS = 0.1
both_clients = pytest.mark.parametrize("connect", [attnd.connect, attnd.connect_all])
both_transports = pytest.mark.parametrize("shared_memory", [True, False])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("recovery"), "--cache_size=64MiB")
    yield server
    server.stop()


def create_one_token_sequence(client):
    """Returns a model and a sequence with one token, whose V is 1."""
    model = client.create_model("m", LAYERS, "f32")
    sequence = model.open_sequence()
    model.append(0, sequence, ONES, ONES)
    return model, sequence


def assert_holds_one_token(model, sequence):
    """Appends a token whose V is 3, and checks that the output is the mean of 1 and 3."""
    assert (model.decode(0, sequence, ONES, ONES, 3 * ONES) == 2).all()


def start_thread(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


class TcpProxy:
    """A proxy for one server. A test can reset its connections, or make them discard all data."""

    def __init__(self, server):
        self.server_address = ("127.0.0.1", int(server.address.rsplit(":", 1)[1]))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets = []
        self.silenced_sockets = set()
        self.is_rejecting = False
        start_thread(self.accept_connections)

    def accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                downstream, _ = self.listener.accept()
                if self.is_rejecting:
                    downstream.close()
                    continue
                upstream = socket.create_connection(self.server_address)
                self.sockets += [downstream, upstream]
                start_thread(self.forward_bytes, downstream, upstream)
                start_thread(self.forward_bytes, upstream, downstream)

    def forward_bytes(self, source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source not in self.silenced_sockets:
                    destination.sendall(data)

    def reset_connections(self):
        for connection in self.sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.sockets.append(self.listener)
        self.reset_connections()
        for connection in self.sockets:
            connection.close()


@pytest.fixture
def proxy(server):
    with contextlib.closing(TcpProxy(server)) as proxy:
        yield proxy


def test_first_call_after_restart_succeeds(start_server):
    first_server = start_server()
    clients = [
        connect(first_server.address, shared_memory=shared_memory)
        for connect in (attnd.connect, attnd.connect_all)
        for shared_memory in (True, False)
    ]
    models_and_sequences = [create_one_token_sequence(client) for client in clients]
    first_server.stop()
    for model, _ in models_and_sequences:
        with raises_status("UNAVAILABLE"):
            model.open_sequence()
    start_server(f"--listen={first_server.address}")
    time.sleep(RECONNECT_INTERVAL_SECONDS)
    for client, (model, lost_sequence) in zip(clients, models_and_sequences, strict=True):
        assert (model.decode(0, model.open_sequence(), ONES, ONES, ONES) == 1).all()
        expected_status = "DATA_LOSS" if isinstance(client, attnd.Cluster) else "NOT_FOUND"
        with raises_status(expected_status, "restart"):
            model.query(0, lost_sequence, ONES)
    assert clients[0].shares_memory


@both_clients
def test_brief_disconnect_keeps_sequences(proxy, connect):
    model, sequence = create_one_token_sequence(connect(proxy.address, shared_memory=False))
    proxy.reset_connections()
    assert (model.query(0, sequence, ONES) == 1).all()
    proxy.is_rejecting = True
    proxy.reset_connections()
    with raises_status("UNAVAILABLE"):
        model.append(0, sequence, ONES, 1000 * ONES)
    proxy.is_rejecting = False
    time.sleep(RECONNECT_INTERVAL_SECONDS)
    assert_holds_one_token(model, sequence)


@pytest.mark.long
def test_keepalive_replaces_dead_connection(proxy):
    client = attnd.connect(proxy.address, timeout=NO_TIMEOUT, shared_memory=False)
    model, sequence = create_one_token_sequence(client)
    time.sleep(12)  # An idle connection stays open, because it answers the server's pings.
    client.info()
    assert len(proxy.sockets) == 2
    proxy.silenced_sockets.update(proxy.sockets)
    client.info()
    proxy.silenced_sockets.update(proxy.sockets)
    assert_holds_one_token(model, sequence)


@pytest.mark.long
def test_call_survives_server_suspension_longer_than_keepalive(server):
    client = attnd.connect(server.address, timeout=NO_TIMEOUT, shared_memory=False)
    model, sequence = create_one_token_sequence(client)
    with server.suspend():
        pending = model.decode(0, sequence, ONES, ONES, 3 * ONES, wait=False)
        time.sleep(14)
    assert (pending.result() == 2).all()


def test_reconnection_resolves_name_again(start_server):
    first_server = start_server()
    port = first_server.address.rsplit(":", 1)[1]
    start_server(f"--listen=127.0.0.2:{port}")
    addresses = ["127.0.0.1"]

    def answer_queries(resolver):
        """Serves DNS, answering every A query with the last of `addresses`."""
        with contextlib.suppress(OSError):
            while True:
                query, peer = resolver.recvfrom(512)
                question = query[12 : query.index(0, 12) + 5]
                answer_count = int(question.endswith(b"\0\1\0\1"))  # Type A, class IN.
                header = query[:2] + struct.pack(">5H", 0x8180, 1, answer_count, 0, 0)
                answer = struct.pack(">3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(addresses[-1])
                resolver.sendto(header + question + answer * answer_count, peer)

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as resolver:
        resolver.bind(("127.0.0.1", 0))
        start_thread(answer_queries, resolver)
        client = attnd.connect(f"dns://127.0.0.1:{resolver.getsockname()[1]}/attnd.test:{port}")
        addresses.append("127.0.0.2")
        first_server.stop()
        time.sleep(RECONNECT_INTERVAL_SECONDS)
        assert client.info().models == 0


def test_idle_shared_memory_connections_are_closed(start_server):
    server = start_server()
    model, sequence = create_one_token_sequence(attnd.connect(server.address))

    def count_connections():
        maps = Path(f"/proc/{server.process.pid}/maps").read_text()
        # Each connection maps a message buffer, and all of them share one tensor region.
        return maps.count("memfd:attnd") - 1

    forks = [sequence.fork() for _ in range(4)]
    with server.suspend():
        steps = [model.query(0, fork, ONES, wait=False) for fork in forks]
        time.sleep(0.1)
    assert all((step.result() == 1).all() for step in steps)
    assert count_connections() > 1
    wait_until(lambda: count_connections() == 1)
    assert_holds_one_token(model, sequence)


@both_clients
@both_transports
def test_interrupt_ends_call_and_rolls_back_step(server, connect, shared_memory):
    client = connect(server.address, timeout=NO_TIMEOUT, shared_memory=shared_memory)
    model, sequence = create_one_token_sequence(client)
    other, scoped = sequence.fork(), sequence.fork()
    out = client.empty(ONES.shape, "f32")
    with server.suspend():
        with expect_interrupt():
            model.decode(0, sequence, ONES, ONES, 1000 * ONES, out=out)
        out[...] = -1
        with expect_interrupt():
            model.append(0, other, ONES, 1000 * ONES, wait=False).result()
        with expect_interrupt(), scoped:
            scoped.fork()
    assert_holds_one_token(model, sequence)
    assert_holds_one_token(model, other)
    assert (out == -1).all()


def test_dropping_pending_step_is_interruptible(server):
    model, sequence = create_one_token_sequence(attnd.connect(server.address, timeout=NO_TIMEOUT))
    with server.suspend(), expect_interrupt():
        model.append(0, sequence, ONES, 1000 * ONES, wait=False)
        time.sleep(0)  # The destructor's exception is raised by the next call.
    with raises_status("ABORTED", "CANCELLED"):
        sequence.fork()
    assert_holds_one_token(model, sequence)


def test_cancelling_await_cancels_step(server):
    model, sequence = create_one_token_sequence(attnd.connect(server.address, timeout=NO_TIMEOUT))
    with server.suspend():
        pending = model.append(0, sequence, ONES, 1000 * ONES, wait=False)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(pending, 0.05))
        with raises_status("CANCELLED"):
            pending.result()
    assert_holds_one_token(model, sequence)


def test_dropping_client_releases_gil(server):
    sequence = attnd.connect(server.address).create_model("m", LAYERS, "f32").open_sequence()
    with server.suspend():
        # The destructor waits for the server, which only another Python thread can resume.
        threading.Timer(0.05, server.process.send_signal, [signal.SIGCONT]).start()
        del sequence
        # Process state T means that the server is still suspended.
        assert ") T " not in Path(f"/proc/{server.process.pid}/stat").read_text()
