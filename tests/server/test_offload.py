"""Offloading KV pages from the device to the host tier (`--host_cache_size`)."""

import pytest
from conftest import assert_program_failed, run_program
from numpy_reference import compute_decode_attention, compute_relative_error
from sample_data import generate_qkv

import attnd

# A token takes 2 KiB in f32, so a 16 MiB cache holds 8,192 tokens.
LAYER = attnd.Layer(4, 2, 128)


def test_sequences_four_times_device_capacity_decode_round_robin(start_server, lavapipe_env):
    flags = ["--backend=vulkan", "--cache_size=16MiB", "--host_cache_size=80MiB"]
    server = start_server(*flags, env=lavapipe_env)
    model = attnd.connect(server.address).create_model("m", [LAYER], "f32")
    contexts = [(model.open_sequence(), *generate_qkv(LAYER, 4099, seed)) for seed in range(8)]
    for sequence, _, k, v in contexts:
        model.append(0, sequence, k[:4096], v[:4096])
    for kv_len in (4097, 4098, 4099):
        for sequence, *qkv in contexts:
            out = model.decode(0, sequence, *(x[kv_len - 1 : kv_len] for x in qkv))
            expected = compute_decode_attention(*(x[:kv_len] for x in qkv))
            assert compute_relative_error(out, expected) < 2e-5

    metrics = server.get_metrics()
    assert metrics['attnd_tier_bytes{tier="host"}'] >= 4 * metrics["attnd_device_capacity_bytes"]
    assert 0 < metrics['attnd_tier_bytes{tier="device"}'] <= 16 << 20
    assert metrics['attnd_moved_bytes_total{direction="to_device"}'] > 2 * (64 << 20)
    assert metrics['attnd_move_seconds_total{direction="to_host"}'] > 0
    assert "of 16 MiB on the device" in server.run_attnctl("info").stdout


@pytest.mark.parametrize(
    ("size", "message"), [("1MiB", "more than cache_size"), ("9TiB", "may use"), ("lots", "a size")]
)
def test_invalid_host_cache_size_fails_startup(size, message):
    flags = ["--backend=cpu", "--cache_size=16MiB", f"--host_cache_size={size}"]
    assert_program_failed(run_program("attnd", *flags), message)
