"""The server's flags and listening addresses, each program's --help, and the C++ example."""

import json
import os

import pytest
from conftest import DEFAULT_FLAGS, ROOT, assert_program_failed, run_program

import attnd


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--listen=0.0.0.0:0", "--insecure"),
        ("--listen=7411", "expected HOST:PORT"),
        ("--backend=metal", 'backend is "metal"'),
        ("--kernels=sse2", "this processor runs"),
        ("--cache_size=lots", "expected a size such as"),
        ("--cache_size=1000TiB", "may use only"),
        ("--queue_size=1000TiB", "may use only"),
        ("--shared_memory_total=1000TiB", "may use only"),
        ("--listen=unix:/nowhere/s", "No such file"),
        ("--page_tokens=24", "power of two"),
        ("--threads=-1", "threads is -1"),
        ("--shared_memory=on", "expected auto, off or an absolute path"),
        ("--shared_memory=/nowhere/s", "No such file"),
        ("--shared_memory_size=1", "shared_memory_size is 1"),
        ("--health_listen=7413", "health_listen is"),
        ("--lease=0s", "lease is 0"),
        ("serve", "unexpected argument"),
    ],
)
def test_invalid_flag_fails_startup_with_cause(flag, message):
    assert_program_failed(run_program("attnd", *DEFAULT_FLAGS, flag), message)


def test_address_in_use_fails_startup(server, start_server, tmp_path):
    unix_server = start_server(f"--listen=unix:{tmp_path}/s")
    metrics_address = server.metrics_url.split("/")[2]
    for flag in (
        f"--listen={server.address}",
        f"--listen={unix_server.address}",
        f"--metrics_listen={metrics_address}",
    ):
        assert_program_failed(run_program("attnd", *DEFAULT_FLAGS, flag), "in use")


def test_flagfile_sets_flags(start_server, tmp_path):
    flagfile = tmp_path / "flags"
    flagfile.write_bytes(
        b"\xef\xbb\xbf# Hi\r\n--backend=cpu \r\n--cache_size=1.5 MiB\r\n--page_tokens=32\r\n\r\n"
    )
    info = attnd.connect(start_server(f"--flagfile={flagfile}").address).info()
    assert (info.cache_bytes, info.page_tokens) == (3 << 19, 32)


def test_repeated_models_flags_accumulate(start_server, tmp_path):
    names = ["gemma-2-9b", "llama-3-8b", "mistral-7b-v0.1", "mistral-7b-v0.3", "qwen2.5-7b"]
    paths = [f"{ROOT}/deploy/models/{name}.json" for name in names]
    (tmp_path / "flags").write_text(f"--models={paths[0]}\n--models={paths[1]},{paths[2]}\n")
    flags = [f"--flagfile={tmp_path}/flags", "--models", paths[3], "--fromenv=models"]
    server = start_server(*flags, env=os.environ | {"FLAGS_models": paths[4]})
    models = json.loads(server.run_attnctl("models", "--json").stdout)
    assert sorted(model["name"] for model in models) == names


def test_listen_resolves_host_name_and_replaces_stale_unix_socket(start_server, tmp_path):
    tcp_address = start_server("--listen=localhost:0").address
    assert attnd.connect(tcp_address.replace("localhost", "127.0.0.1")).info().backend == "cpu"
    start_server(f"--listen=unix:{tmp_path}/s").stop()
    server = start_server(f"--listen=unix://{tmp_path}/s")
    assert attnd.connect(server.address).info().backend == "cpu"
    server.process.terminate()
    assert server.process.wait(30) == 0
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("flag", ["--help", "-h"])
@pytest.mark.parametrize(
    ("program", "expected_text"),
    [("attnd", "--cache_size"), ("attnctl", "--server"), ("attnd_example", "HOST:PORT")],
)
def test_help_succeeds(program, expected_text, flag):
    result = run_program(program, flag)
    assert (result.returncode, result.stderr) == (0, "")
    assert expected_text in result.stdout


def test_cpp_example_prints_expected_outputs(server):
    assert run_program("attnd_example", server.address).stdout.split() == ["1", "1.5", "2", "2.5"]
