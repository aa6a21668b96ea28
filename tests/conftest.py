"""Fixtures and helpers that start attnd servers and run its programs, for all the Python tests."""

import contextlib
import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import grpc
import pytest

import attnd

ROOT = Path(__file__).resolve().parents[1]
BIN = ROOT / "build" / "bin"
DEFAULT_FLAGS = [
    "--backend=cpu",
    "--listen=127.0.0.1:0",
    "--metrics_listen=127.0.0.1:0",
    "--cache_size=1GiB",
]
TRANSPORTS = ["shared", "tcp", "unix"]
# The gRPC channel option that ignores the environment's HTTP proxy, since servers are on loopback.
NO_PROXY = ("grpc.enable_http_proxy", 0)
# A urllib opener that ignores the proxy too.
HTTP_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and "ATTND_LONG_TESTS" not in os.environ:
        pytest.skip("only `./run test --long` runs this test")


class Server:
    """An attnd process that listens on free loopback ports and logs to a file in `directory`."""

    def __init__(self, directory, *flags, env=None, program=(BIN / "attnd",)):
        self.log_path = directory / f"attnd-{time.monotonic_ns()}.log"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen([*program, *DEFAULT_FLAGS, *flags], stderr=log, env=env)
        # The timeout is long because a software Vulkan device compiles shaders at startup.
        wait_until(lambda: "listening on" in self.read_log() or not self.is_running(), timeout=300)
        log_text = self.read_log()
        assert "listening on" in log_text, log_text
        self.address = re.search(r"listening on (\S+)", log_text)[1]
        self.metrics_url = re.search(r"metrics on (\S+)", log_text)[1]

    def read_log(self):
        return self.log_path.read_text()

    def is_running(self):
        return self.process.poll() is None

    def get_metrics(self, by_model=False):
        """Maps series to values, summed over the `model` and `tenant` labels unless `by_model`."""
        with HTTP_OPENER.open(self.metrics_url) as response:
            lines = response.read().decode().splitlines()
        values = {}
        for line in lines:
            if not line or line[0] == "#":
                continue
            series, value = line.rsplit(" ", 1)
            if not by_model:
                labels = re.findall(r'\w+="(?:[^"\\]|\\.)*"', series)
                labels = [label for label in labels if not label.startswith(("model=", "tenant="))]
                series = series.split("{")[0] + ("{" + ",".join(labels) + "}" if labels else "")
            values[series] = values.get(series, 0) + float(value)
        return values

    def run_attnctl(self, *arguments):
        return run_program("attnctl", f"--server={self.address}", *arguments)

    @contextlib.contextmanager
    def suspend(self):
        """Suspends the server process with SIGSTOP for the duration of a `with` block."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self):
        """Kills the server with SIGKILL, and waits for it to exit."""
        self.process.kill()
        self.process.wait()


def run_program(program, *arguments, timeout=120, **options):
    """Runs a program from build/bin, and returns its `CompletedProcess` with text output."""
    return subprocess.run(
        [BIN / program, *arguments], capture_output=True, text=True, timeout=timeout, **options
    )


def run_checked(*command, **options):
    """Runs any command, asserts that its exit status is 0, and returns its standard output."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_program_failed(result, message):
    """Asserts that a `CompletedProcess` has exit status 1 and `message` in its standard error."""
    assert result.returncode == 1, result.stderr
    assert message in result.stderr


def raises_status(code, pattern=None):
    """Like `pytest.raises`, for an `attnd.Error` with the gRPC status name `code`."""
    return pytest.raises(attnd.Error, match=pattern, check=lambda error: error.code == code)


@contextlib.contextmanager
def expect_interrupt():
    """Sends this process a signal with Ctrl-C's handler, and expects that to end the block."""
    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR1])
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            timer.start()
            yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous_handler)


def wait_until(condition, timeout=30):
    """Polls `condition` until it is true. Raises AssertionError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.01)


def find_free_ports(count):
    """Returns loopback ports that were free just now. Prefer port 0 where a program allows it."""
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


@pytest.fixture(params=TRANSPORTS)
def every_transport(request):
    """Runs a test once for each transport. The server fixtures then offer that transport."""
    return request.param


def get_transport(request):
    """Returns the running test's `every_transport` parameter, or "shared" if it has none."""
    callspec = getattr(request.node, "callspec", None)
    return callspec.params.get("every_transport", "shared") if callspec else "shared"


def get_transport_flags(transport, socket_path):
    return {
        "shared": [],
        "tcp": ["--shared_memory=off"],
        "unix": ["--shared_memory=off", f"--listen=unix:{socket_path}"],
    }[transport]


@pytest.fixture
def start_server(tmp_path, request):
    """A function that starts a `Server` with extra flags. The servers stop when the test ends."""
    servers = []

    def start(*flags, **options):
        transport_flags = get_transport_flags(get_transport(request), tmp_path / str(len(servers)))
        servers.append(Server(tmp_path, *transport_flags, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(start_server):
    """A new server with the default flags, which must still be running when the test ends."""
    server = start_server()
    yield server
    assert server.is_running(), server.read_log()


@pytest.fixture
def client(server):
    return attnd.connect(server.address)


@pytest.fixture(scope="session")
def reused_servers():
    """The servers that `reused_server` has started, by transport."""
    servers = {}
    yield servers
    for server in servers.values():
        server.stop()


@pytest.fixture
def reused_server(reused_servers, tmp_path_factory, request):
    """A server with the default flags that outlives the test, which saves a startup.

    The test must not suspend or stop it, or depend on its metrics, counts or list of models. A
    model name must have the same definition in every test that uses this fixture.
    """
    transport = get_transport(request)
    if transport not in reused_servers or not reused_servers[transport].is_running():
        directory = tmp_path_factory.mktemp(transport)
        flags = get_transport_flags(transport, directory / "socket")
        reused_servers[transport] = Server(directory, *flags)
    server = reused_servers[transport]
    yield server
    assert server.is_running(), server.read_log()


@pytest.fixture
def reused_server_client(reused_server):
    """A new client of `reused_server`."""
    return attnd.connect(reused_server.address)


@pytest.fixture
def lavapipe_env():
    """Environment variables with which the only Vulkan device is lavapipe, a software driver."""
    env_file = ROOT / "build" / "vulkan_test.env"
    if not env_file.exists() or not (lines := env_file.read_text().splitlines()):
        pytest.skip("`./run test` has not installed lavapipe")
    return os.environ | dict(line.split("=", 1) for line in lines)


@pytest.fixture
def channel(server):
    """A grpcio channel to `server`, for tests that bypass the attnd client."""
    options = [NO_PROXY, ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.address, options) as channel:
        yield channel


class Stubs(NamedTuple):
    """The modules that protoc generates from attnd.proto."""

    messages: ModuleType  # attnd_pb2
    services: ModuleType  # attnd_pb2_grpc


@pytest.fixture(scope="session")
def stubs(tmp_path_factory):
    return generate_stubs(tmp_path_factory.mktemp("stubs"))


def generate_stubs(output_directory):
    """Generates and imports the stubs, as a user without the attnd package would."""
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto/attnd/v1"]
    arguments = ["--python_out=.", "--grpc_python_out=.", "attnd.proto"]
    run_checked(*protoc, *arguments, cwd=output_directory)
    sys.path.append(str(output_directory))
    return Stubs(importlib.import_module("attnd_pb2"), importlib.import_module("attnd_pb2_grpc"))
