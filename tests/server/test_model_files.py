"""Loading JSON model files, including the presets, with `attnd --models` and `attnctl create`."""

import json

import pytest
import torch
from conftest import ROOT, assert_program_failed, run_program

import attnd

pytestmark = pytest.mark.usefixtures("every_transport")

PRESETS = sorted((ROOT / "deploy" / "models").glob("*.json"))


def test_presets_load_at_startup_and_through_attnctl_and_run_a_step(start_server):
    server = start_server("--models=" + ",".join(map(str, PRESETS[:4])))
    client = attnd.connect(server.address)
    assert client.info().models == 4
    assert server.run_attnctl("create", *PRESETS).returncode == 0
    for path in PRESETS:
        model = client.get_model(path.stem)
        assert len(model.layers) == json.loads(path.read_text())["layer_count"]
        layer = model.layers[0]
        q = torch.zeros(1, layer.q_heads, layer.qk_dim)
        k = torch.ones(1, layer.kv_heads, layer.qk_dim)
        v = None if layer.v_from_k else k
        sinks = torch.zeros(layer.q_heads) if layer.sinks_per_step else None
        out = model.decode(0, model.open_sequence(), q, k, v, sinks=sinks)
        # gpt-oss has a sink, which takes half of the attention weight here.
        assert (out == (0.5 if path.stem == "gpt-oss-20b" else 1)).all()
    gemma_layers = client.get_model("gemma-3-27b").layers
    full_layer_indices = [index for index, layer in enumerate(gemma_layers) if layer.window is None]
    assert full_layer_indices == list(range(5, 62, 6))


def test_model_file_with_bom_and_crlf_defines_same_model(reused_server, tmp_path):
    path = tmp_path / "my model é.json"
    path.write_bytes(b"\xef\xbb\xbf" + PRESETS[0].read_bytes().replace(b"\n", b" \r\n") + b"\r\n")
    assert reused_server.run_attnctl("create", PRESETS[0], path).returncode == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not an attnd.v1.Model"),
        ("{}".encode("utf-16"), "UTF-16"),
        (b'{"windoww": 3}', "windoww"),
        (b" " * (5 << 20), "more than"),
        (
            b'{"name": "m", "kv_type": 3, "layers": [{"q_heads": 3, "kv_heads": 2}]}',
            "layers[0].kv_heads is 2",
        ),
    ],
    ids=["missing", "empty", "utf16", "unknown_field", "oversized", "invalid_layer"],
)
def test_invalid_model_file_error_names_file_and_cause(reused_server, tmp_path, content, message):
    path = tmp_path / "bad.json"
    if content is not None:
        path.write_bytes(content)
    flags = ["--listen=127.0.0.1:0", "--cache_size=1MiB", f"--models={path}"]
    startup_result = run_program("attnd", *flags, timeout=30)
    for result in (startup_result, reused_server.run_attnctl("create", path)):
        assert_program_failed(result, message)
        assert "bad.json" in result.stderr
