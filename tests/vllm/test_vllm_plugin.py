"""The parts of the plugin that run without vLLM: its entry points, settings and sampler."""

import importlib.metadata
import math
import pkgutil
import sys
import tomllib

import pytest
import torch
from certificates import create_certificate
from conftest import ROOT, run_checked

import attnd.vllm
from attnd.vllm._sampling_operators import apply_token_constraints, sample_tokens
from attnd.vllm._settings import create_client

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
ENTRY_POINTS = [group["attnd"] for group in PYPROJECT["project"]["entry-points"].values()]


def test_plugin_does_nothing_without_server_address(monkeypatch):
    monkeypatch.delenv("ATTND_SERVER", raising=False)
    program = f"""import pkgutil, sys
print([pkgutil.resolve_name(name)() for name in {ENTRY_POINTS}], "torch" in sys.modules)"""
    assert run_checked(sys.executable, "-c", program) == "[None, None] False\n"


def test_pins_agree_and_other_version_is_refused(monkeypatch):
    pin = f"vllm=={attnd.vllm.VLLM_VERSION}"
    assert PYPROJECT["project"]["optional-dependencies"]["vllm"] == [pin]
    assert pin in PYPROJECT["dependency-groups"]["vllm"]
    monkeypatch.setenv("ATTND_SERVER", "embedded")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.1.0")
    with pytest.raises(NotImplementedError, match=r"but 0\.1\.0 is installed"):
        attnd.vllm.check_environment()


def test_visible_gpu_keeps_built_in_platform_and_is_refused(monkeypatch):
    get_platform_class_name, check_environment = map(pkgutil.resolve_name, ENTRY_POINTS)
    monkeypatch.setenv("ATTND_SERVER", "embedded")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: attnd.vllm.VLLM_VERSION)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert get_platform_class_name() == "attnd.vllm._platform.AttndPlatform"
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert get_platform_class_name() is None
    with pytest.raises(NotImplementedError, match="on a CUDA or ROCm device"):
        check_environment()


def test_client_presents_its_certificate(start_server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("server", "client"):
        create_certificate(tmp_path, name)
    flags = ["--tls_cert=server.crt", "--tls_key=server.key", "--tls_client_ca=client.crt"]
    monkeypatch.setenv("ATTND_SERVER", start_server(*flags).address)
    monkeypatch.setenv("ATTND_TLS_CA", "server.crt")
    with pytest.raises(attnd.Error):
        create_client().info()
    monkeypatch.setenv("ATTND_TLS_CERT", "client.crt")
    monkeypatch.setenv("ATTND_TLS_KEY", "client.key")
    assert create_client().info().backend == "cpu"


def test_samples_follow_distribution_at_temperature():
    count, probabilities = 2000, torch.tensor([0, 0.5, 0, 0.3, 0.2, 0])
    logits = 2 * probabilities.log().expand(count, -1)
    requests, seeds = torch.zeros(count, dtype=torch.int64), torch.tensor([-5])
    ids = sample_tokens(logits, requests, torch.tensor([2.0]), seeds, torch.arange(count), True)
    frequencies = ids.bincount(minlength=6) / count
    # Three standard deviations are at most 0.034.
    torch.testing.assert_close(frequencies, probabilities, atol=0.034, rtol=0)
    assert torch.equal(frequencies == 0, probabilities == 0)


def test_min_tokens_yields_only_to_grammar_that_allows_only_stop_tokens():
    logits = torch.tensor([[-math.inf, 1], [0, 1], [0, 1]])
    zeros, ones = torch.zeros(1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)
    no_allowed_ids_or_biases = (zeros, zeros[None], zeros, zeros[None], zeros[None])
    requests, positions, min_lengths = zeros.expand(3), torch.tensor([8, 8, 9]), 10 * ones
    apply_token_constraints(
        logits,
        requests,
        positions,
        *no_allowed_ids_or_biases,
        min_lengths,
        ones,
        ones,
        ones[None],
        True,
    )
    assert logits.tolist() == [[-math.inf, 1], [0, -math.inf], [0, 1]]
