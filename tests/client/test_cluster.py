"""Clients of several servers: copying a sequence between servers, and sharding it across them."""

import numpy as np
import pytest
from certificates import create_certificate
from conftest import raises_status, wait_until
from numpy_reference import compute_decode_attention, compute_relative_error
from sample_data import generate_qkv

import attnd

# A token takes 2 KiB in f32, so a 16 MiB cache holds 8,192 tokens.
LAYER = attnd.Layer(4, 2, 128)
NARROW_LAYER = attnd.Layer(4, 1, 16)


@pytest.mark.parametrize(("kv_type", "tolerance"), [("bf16", 6e-3), ("int4", 0.14)])
def test_copy_sequence_moves_kv_between_backends(start_server, lavapipe_env, kv_type, tolerance):
    servers = [
        start_server("--page_tokens=16"),
        start_server("--backend=vulkan", "--cache_size=16MiB", env=lavapipe_env),
    ]
    models = [
        attnd.connect(server.address).create_model("m", [LAYER], kv_type) for server in servers
    ]
    q, k, v = generate_qkv(LAYER, 5020)
    sequence = models[0].open_sequence()
    models[0].append(0, sequence, k[:5000], v[:5000])
    outs, expected = [], []
    for kv_len in range(5001, 5021):
        # The sequence moves to the other server every 5 tokens.
        model = models[(kv_len + 4) // 5 % 2]
        if kv_len % 5 == 1:
            sequence = model.copy_sequence(sequence)
        outs.append(model.decode(0, sequence, *(x[kv_len - 1 : kv_len] for x in (q, k, v))))
        expected.append(compute_decode_attention(q[:kv_len], k[:kv_len], v[:kv_len]))
    assert compute_relative_error(np.array(outs), np.array(expected)) < tolerance
    for server in servers:
        assert server.get_metrics()['attnd_moved_bytes_total{direction="import"}'] > 0
        assert server.get_metrics()['attnd_moved_bytes_total{direction="export"}'] > 0


@pytest.fixture
def small_servers(start_server):
    """Three servers with 16 MiB caches, by address."""
    servers = (start_server("--cache_size=16MiB", "--threads=1") for _ in range(3))
    return {server.address: server for server in servers}


@pytest.fixture(scope="module")
def long_context_qkv():
    return generate_qkv(LAYER, 20100)


@pytest.mark.usefixtures("every_transport")
def test_context_too_long_for_one_server_is_sharded(
    small_servers, reused_server_client, long_context_qkv
):
    sinks, slopes = [0.5, -1, 2, 0], [2**-8, 2**-9, 2**-10, 2**-11]
    layers = [attnd.Layer(4, 2, 128, window=15000, sinks=sinks, alibi_slopes=slopes)]
    cluster = attnd.connect_all(small_servers, split=2048)
    q, k, v = long_context_qkv
    model = attnd.connect(next(iter(small_servers))).create_model("long_context", layers, "f32")
    with raises_status("RESOURCE_EXHAUSTED", "can never fit"):
        model.append(0, model.open_sequence(), k, v)

    # The reference is one server whose cache holds the whole context.
    results_by_client = []
    for client in (reused_server_client, cluster):
        model = client.create_model("long_context", layers, "f32")
        sequence = model.open_sequence()
        model.append(0, sequence, k[:18400], v[:18400])
        results_by_client.append(
            [
                model.prefill(0, sequence, q[rows], k[rows], v[rows], return_lse=True)
                for rows in (slice(18400, 18500), slice(18500, 18501))
            ]
        )
    assert set(cluster.servers_of(sequence)) == set(small_servers)
    for (out, lse), (sharded_out, sharded_lse) in zip(*results_by_client, strict=True):
        assert compute_relative_error(sharded_out, out) < 2e-6
        assert compute_relative_error(sharded_lse, lse) < 2e-6


@pytest.fixture(scope="module")
def context_qkv():
    """3,000 tokens, which make three shards with `split=1024`."""
    return generate_qkv(LAYER, 3000)


def create_sharded_sequence(cluster, qkv):
    model = cluster.create_model("m", [LAYER], "f32")
    sequence = model.open_sequence()
    model.append(0, sequence, *qkv[1:])
    return model, sequence


def assert_last_query_matches_reference(model, sequence, qkv):
    out = model.query(0, sequence, qkv[0][-1:])
    assert compute_relative_error(out, compute_decode_attention(*qkv)) < 2e-5


def generate_next_token():
    return generate_qkv(LAYER, 1, seed=1)


@pytest.mark.usefixtures("every_transport")
@pytest.mark.parametrize("shard_index", [0, 2])
def test_server_killed_during_step_reports_server_lost(small_servers, context_qkv, shard_index):
    cluster = attnd.connect_all(small_servers, split=1024)
    model, sequence = create_sharded_sequence(cluster, context_qkv)
    killed_server = small_servers[cluster.servers_of(sequence)[shard_index]]
    with killed_server.suspend():
        pending = model.decode(0, sequence, *generate_next_token(), wait=False)
        assert not pending.done()
        killed_server.stop()
    with raises_status("UNAVAILABLE", f"{killed_server.address}.*prefill again") as caught:
        pending.result()
    assert [fault.reason for fault in caught.value.faults] == ["SERVER_LOST"]

    sequence.release()
    assert cluster.info().sequences == 0
    model, sequence = create_sharded_sequence(cluster, context_qkv)
    assert_last_query_matches_reference(model, sequence, context_qkv)


def test_suspended_server_keeps_its_shards_and_restarted_server_loses_them(
    small_servers, start_server, context_qkv
):
    cluster = attnd.connect_all(small_servers, split=1024, timeout=1)
    model, first_sequence = create_sharded_sequence(cluster, context_qkv)
    suspended_server = small_servers[cluster.servers_of(first_sequence)[1]]
    with suspended_server.suspend(), raises_status("UNAVAILABLE", "retry"):
        model.decode(0, first_sequence, *generate_next_token())
    assert_last_query_matches_reference(model, first_sequence, context_qkv)
    wait_until(lambda: len(cluster.servers()) == 3)

    model, second_sequence = create_sharded_sequence(cluster, context_qkv)
    address = cluster.servers_of(second_sequence)[1]
    small_servers[address].stop()
    start_server(f"--listen={address}")
    with raises_status("DATA_LOSS", "prefill again"):
        model.decode(0, second_sequence, *generate_next_token())


def test_sequence_survives_stop_of_drained_server(small_servers, context_qkv):
    cluster = attnd.connect_all(small_servers, split=1024)
    model, sequence = create_sharded_sequence(cluster, context_qkv)
    q = generate_next_token()[0]
    expected = model.query(0, sequence, q)
    address = cluster.servers_of(sequence)[1]
    cluster.drain(address)
    assert small_servers[address].get_metrics()["attnd_sequences"] == 0
    small_servers[address].stop()
    assert address not in cluster.servers()
    assert compute_relative_error(model.query(0, sequence, q), expected) < 2e-6


def test_host_name_is_resolved_and_must_match_certificate(start_server, tmp_path):
    create_certificate(tmp_path, "attnd", alt_name="DNS:localhost")
    certificate = tmp_path / "attnd.crt"
    server = start_server(f"--tls_cert={certificate}", f"--tls_key={tmp_path}/attnd.key")
    named_address = server.address.replace("127.0.0.1", "localhost")
    assert attnd.connect_all(named_address, tls=certificate).servers() == [server.address]
    with raises_status("UNAVAILABLE", "no server can be used"):
        attnd.connect_all(server.address, tls=certificate)


@pytest.mark.parametrize(
    ("addresses", "split", "pattern"),
    [
        ([], None, "empty"),
        ("localhost", None, "HOST:PORT"),
        ([1], None, "str"),
        ("unix:s", True, "split"),
    ],
)
def test_connect_all_rejects_invalid_arguments(addresses, split, pattern):
    with raises_status("INVALID_ARGUMENT", pattern):
        attnd.connect_all(addresses, split=split)


@pytest.fixture(scope="module")
def million_token_case():
    """The last token's Q, all K and V, and the expected output. They are slow to compute."""
    q, k, v = generate_qkv(NARROW_LAYER, (1 << 20) + 1)
    q = q[-1:].copy()
    k[777_777] = 4 * q[0, 0]  # This key dominates head 0's output, so losing it fails the test.
    return q, k, v, compute_decode_attention(q, k, v)


@pytest.mark.parametrize("split", [None, 1 << 17])
def test_million_token_decode_matches_reference(start_server, million_token_case, split):
    cluster = attnd.connect_all([start_server().address for _ in range(3)], split=split)
    model = cluster.create_model("m", [NARROW_LAYER], "f32")
    q, k, v, expected = million_token_case
    sequence = model.open_sequence()
    model.append(0, sequence, k[:-1], v[:-1])
    out = model.decode(0, sequence, q, k[-1:], v[-1:])
    assert sequence.length() == (1 << 20) + 1
    assert compute_relative_error(out, expected) < 2e-5
