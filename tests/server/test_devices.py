"""Listing and selecting Vulkan devices, with the lavapipe software driver."""

import json
import os

import numpy as np
import pytest
from conftest import assert_program_failed, run_program

import attnd

# A software device compiles its shaders slowly.
TIMEOUT_SECONDS = 600


def run_attnd(*flags, env):
    base_flags = ["--listen=127.0.0.1:0", "--metrics_listen=", "--cache_size=8MiB"]
    return run_program("attnd", *base_flags, *flags, env=env, timeout=TIMEOUT_SECONDS)


def list_devices(*flags, env):
    return run_program("attnctl", "devices", *flags, env=env, timeout=TIMEOUT_SECONDS).stdout


def test_attnctl_lists_devices_without_server(lavapipe_env):
    (line,) = list_devices(env=lavapipe_env).splitlines()
    assert line.startswith("0  llvmpipe")
    assert "software" in line
    assert line.endswith("kernels: matrix, scalar")
    (device,) = json.loads(list_devices("--json", env=lavapipe_env))
    assert (device["index"], device["kernels"]) == (0, ["matrix", "scalar"])


def test_auto_backend_skips_software_device_and_logs_reason(start_server, lavapipe_env):
    server = start_server("--backend=auto", env=lavapipe_env)
    assert attnd.connect(server.address).info().backend == "cpu"
    assert "it is a software device" in server.read_log()


def test_auto_backend_uses_software_device_selected_by_name(start_server, lavapipe_env):
    server = start_server("--backend=auto", "--device=LLVMpipe", env=lavapipe_env)
    client = attnd.connect(server.address)
    assert (client.info().backend, client.info().kernels) == ("vulkan", "matrix")
    # The startup self-test uses this layer shape, so its shaders are already compiled.
    model = client.create_model("m", [attnd.Layer(4, 1, 32)])
    q, kv = np.ones((1, 4, 32), np.float32), np.full((1, 1, 32), 7, np.float32)
    np.testing.assert_allclose(model.decode(0, model.open_sequence(), q, kv, kv), 7, rtol=1e-3)
    series = 'attnd_kernel_seconds_sum{attention="full",backend="vulkan",phase="decode"}'
    assert server.get_metrics()[series] > 0


@pytest.mark.long  # Each case compiles 48 shaders.
@pytest.mark.parametrize(
    ("flags", "kernels"),
    [
        (["--backend=auto", "--device=LLVMpipe"], "matrix"),
        (["--backend=vulkan", "--kernels=scalar"], "scalar"),
    ],
)
def test_selected_device_passes_attnctl_verify(start_server, lavapipe_env, flags, kernels):
    server = start_server(*flags, env=lavapipe_env)
    info = attnd.connect(server.address).info()
    assert (info.backend, info.kernels) == ("vulkan", kernels)
    result = run_program("attnctl", f"--server={server.address}", "verify", timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stdout.count(" ok\n")) == (0, 24), result


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--backend=vulkan", "--device=1"], "expected 0 to 0"),
        (["--backend=vulkan", "--kernels=avx2"], "supports matrix, scalar"),
        (["--backend=cpu", "--device=0"], "only with backend vulkan"),
        (["--backend=vulkan", "--cache_size=4000GiB"], "smaller --cache_size"),
    ],
)
def test_invalid_device_flags_fail_startup_with_cause(lavapipe_env, flags, message):
    assert_program_failed(run_attnd(*flags, env=lavapipe_env), message)


def test_without_driver_auto_backend_uses_cpu_and_vulkan_backend_fails(start_server, tmp_path):
    env = os.environ | {
        "VK_DRIVER_FILES": str(tmp_path / "none.json"),
        "VK_ICD_FILENAMES": str(tmp_path / "none.json"),
    }
    server = start_server("--backend=auto", env=env)
    assert "skipping Vulkan" in server.read_log()
    assert_program_failed(run_attnd("--backend=vulkan", env=env), "Vulkan")
    assert list_devices(env=env).startswith("no Vulkan devices")
    assert json.loads(list_devices("--json", env=env)) == []
