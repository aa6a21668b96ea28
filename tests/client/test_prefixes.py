"""The prefix cache, through the Python client: hits, isolation, eviction and pins."""

import numpy as np
import pytest
from conftest import raises_status, wait_until

import attnd

PAGE_TOKENS = 64
TOKEN_IDS = list(range(1000, 1300))


def create_model(client, name="m", fingerprint="a", windows=(None, None)):
    """Creates a model with a layer for each entry of `windows`. A page takes 32 KiB per layer."""
    layers = [attnd.Layer(1, 1, 64, window=window) for window in windows]
    return client.create_model(name, layers, "f32", fingerprint=fingerprint, rewind=0)


def run_prefill(model, sequence, token_ids, layers=(0, 1), **options):
    """Appends the tokens to each layer, and returns each layer's last output.

    A token's V is its ID and all scores are 0, so an output is the mean of the visible IDs.
    """
    zeros = np.zeros((len(token_ids), 1, 64), np.float32)
    v = zeros + np.array(token_ids, np.float32)[:, None, None]
    return [
        model.prefill(layer, sequence, zeros, zeros, v, **options)[-1, 0, 0] for layer in layers
    ]


def run_prompt(model, token_ids, salt=""):
    """Prefills a temporary sequence, checks its output, and returns its count of cached tokens."""
    sequence = model.open_sequence(token_ids, salt)
    hit_length = sequence.length()
    expected = [np.mean(token_ids[-(layer.window or 0) :]) for layer in model.layers]
    assert run_prefill(model, sequence, token_ids[hit_length:]) == pytest.approx(expected, rel=1e-5)
    return hit_length


@pytest.mark.usefixtures("every_transport")
def test_hit_covers_whole_pages_and_excludes_last_token(server, client):
    model = create_model(client)
    prompts = [TOKEN_IDS, TOKEN_IDS, TOKEN_IDS[:256]]
    assert [run_prompt(model, prompt) for prompt in prompts] == [0, 256, 192]
    assert run_prompt(model, [*TOKEN_IDS[:130], 5, *TOKEN_IDS[131:]]) == 128
    assert model.match_prefix([5, *TOKEN_IDS[1:]]) == 0
    assert model.match_prefix(np.array(TOKEN_IDS)) == 256
    assert client.info().used_pages == 0
    metrics = server.get_metrics()
    assert metrics["attnd_prefix_hit_tokens_total"] == 256 + 192 + 128
    assert metrics["attnd_prefix_hit_bytes_total"] == (256 + 192 + 128) * 1024
    assert metrics["attnd_prefix_idle_bytes"] == (256 + 128) * 1024


def test_prefixes_are_isolated_by_tenant_model_fingerprint_and_salt(start_server, tmp_path):
    (tmp_path / "tokens").write_text("ada ada-0123456789abcdef\nbob bob-0123456789abcdef\n")
    server = start_server(f"--tokens={tmp_path}/tokens")
    ada, bob = (
        attnd.connect(server.address, token=f"{name}-0123456789abcdef") for name in ("ada", "bob")
    )
    model = create_model(ada)
    salts = ["", "x", b"x", b"\xff", ""]
    assert [run_prompt(model, TOKEN_IDS, salt) for salt in salts] == [0, 0, 256, 0, 256]
    assert run_prompt(create_model(bob), TOKEN_IDS) == 0
    assert run_prompt(create_model(ada, "n"), TOKEN_IDS) == 0
    ada.delete_model("m")
    assert run_prompt(create_model(ada, fingerprint="b"), TOKEN_IDS) == 0
    with raises_status("FAILED_PRECONDITION", "has no fingerprint"):
        run_prompt(create_model(ada, "o", fingerprint=""), TOKEN_IDS)


def test_metrics_label_at_most_64_models_per_tenant(start_server, tmp_path):
    (tmp_path / "tokens").write_text("a a-0123456789abcdef 1MiB\nb b-0123456789abcdef\n")
    server = start_server(f"--tokens={tmp_path}/tokens")
    tenant_a, tenant_b = (
        attnd.connect(server.address, token=f"{name}-0123456789abcdef") for name in "ab"
    )
    for index in range(70):
        run_prompt(create_model(tenant_a, str(index)), [1])
    model = create_model(tenant_b)
    assert [run_prompt(model, TOKEN_IDS) for _ in range(2)] == [0, 256]
    assert model.pin_prefix(TOKEN_IDS) == 256

    metrics = server.get_metrics(by_model=True)
    assert metrics['attnd_prefix_asked_tokens_total{model="63",tenant="a"}'] == 1
    assert metrics['attnd_prefix_asked_tokens_total{tenant="a"}'] == 70 - 64
    assert metrics['attnd_prefix_hit_tokens_total{model="m",tenant="b"}'] == 256
    labels = 'attention="full",backend="cpu",model="m",phase="prefill",tenant="b"'
    assert metrics[f"attnd_tokens_total{{{labels}}}"] == 2 * (300 + 44)
    assert metrics['attnd_model_pins{model="m",tenant="b"}'] == 1
    assert metrics['attnd_tenant_cache_bytes{tenant="b"}'] == 256 * 1024
    assert metrics['attnd_tenant_quota_bytes{tenant="a"}'] == 1 << 20


def test_page_is_published_once_it_has_token_ids_and_kv_in_every_layer(client):
    model = create_model(client)
    sequence = model.open_sequence(TOKEN_IDS[:100])
    run_prefill(model, sequence, TOKEN_IDS, layers=[0])
    assert model.match_prefix(TOKEN_IDS) == 0
    with raises_status("INVALID_ARGUMENT"):
        run_prefill(model, sequence, [*TOKEN_IDS[:-1], np.inf], layers=[1])
    assert model.match_prefix(TOKEN_IDS) == 0
    run_prefill(model, sequence, TOKEN_IDS, layers=[1])
    assert model.match_prefix(TOKEN_IDS) == PAGE_TOKENS
    sequence.extend_tokens(TOKEN_IDS[100:])
    assert model.match_prefix(TOKEN_IDS) == 256
    assert (sequence.named_tokens, sequence.fork().named_tokens) == (300, 300)


def test_truncate_drops_token_ids_and_keeps_published_pages(client):
    model = create_model(client)
    sequence = model.open_sequence(TOKEN_IDS)
    run_prefill(model, sequence, TOKEN_IDS[:200])
    sequence.truncate(100)
    other_ids = [*TOKEN_IDS[:100], *range(200)]
    run_prefill(model, sequence, other_ids[100:])
    assert (model.match_prefix(TOKEN_IDS), model.match_prefix(other_ids)) == (192, 64)
    sequence.extend_tokens(other_ids[100:])
    assert (run_prompt(model, TOKEN_IDS), run_prompt(model, other_ids)) == (192, 256)


def test_hit_never_ends_inside_bidirectional_span(client):
    model = create_model(client)
    sequence = model.open_sequence(TOKEN_IDS)
    run_prefill(model, sequence, TOKEN_IDS, spans=[(100, 200)])
    assert [model.match_prefix(TOKEN_IDS[:length]) for length in (129, 193, 257)] == [64, 64, 256]
    assert model.match_prefix([*TOKEN_IDS[:199], 5, *TOKEN_IDS[200:]]) == 64

    # Tokens 100 to 149 attended to the truncated rest of their span, so they cannot be cached.
    truncated = model.open_sequence(TOKEN_IDS)
    truncated.truncate(150)
    other_ids = [*TOKEN_IDS[:150], *range(150)]
    run_prefill(model, truncated, other_ids[150:])
    truncated.extend_tokens(other_ids[150:])
    assert model.match_prefix(other_ids) == 64


def test_steps_with_tree_or_key_offset_publish_no_pages(client):
    model = create_model(client)
    sequence = model.open_sequence(TOKEN_IDS)
    run_prefill(model, sequence, TOKEN_IDS[:60])
    run_prefill(model, sequence, [7] * 8, parents=[-1] * 8)
    sequence.keep_path([3])
    run_prefill(model, sequence, [7] * 8)
    run_prefill(model, model.open_sequence(TOKEN_IDS), TOKEN_IDS, key_offset=500)
    assert (sequence.named_tokens, model.match_prefix(TOKEN_IDS)) == (60, 0)


def test_pages_freed_by_sliding_window_serve_hits_until_evicted(start_server):
    client = attnd.connect(start_server("--cache_size=1MiB").address)  # 32 one-layer pages.
    model = create_model(client, windows=(None, 64))
    token_ids = list(range(12 * PAGE_TOKENS))
    sequence = model.open_sequence(token_ids)
    for start in range(0, len(token_ids), PAGE_TOKENS):
        run_prefill(model, sequence, token_ids[start : start + PAGE_TOKENS])
    assert client.info().used_pages == 12 + 2
    assert run_prompt(model, [*token_ids[:130], 5]) == 128

    # Reserving 4 more than the 8 free pages evicts the window layer's least recently used pages:
    # 0, 2, 3 and 4.
    evictor = create_model(client, "evictor", windows=[None]).open_sequence()
    evictor.reserve((8 + 4) * PAGE_TOKENS)
    hit_page_counts = [
        model.match_prefix(token_ids[: page_count * PAGE_TOKENS + 1]) // PAGE_TOKENS
        for page_count in range(1, 8)
    ]
    assert hit_page_counts == [0, 2, 2, 2, 2, 6, 7]


def test_eviction_shortens_least_recently_used_unpinned_prefix(start_server):
    server = start_server("--cache_size=1MiB")  # 16 two-layer pages.
    client = attnd.connect(server.address)
    model = create_model(client)
    pinned, oldest, recent = ([first_id, *TOKEN_IDS[1:257]] for first_id in (1, 2, 3))
    for prompt in (pinned, recent, oldest, recent):
        run_prompt(model, prompt)
    assert (model.pin_prefix(pinned), model.pin_prefix(pinned, "unknown")) == (256, 0)
    assert (client.info().used_pages, model.free_tokens()) == (4, 12 * PAGE_TOKENS)

    with raises_status("RESOURCE_EXHAUSTED"):
        model.open_sequence().reserve(13 * PAGE_TOKENS)
    model.open_sequence().reserve(7 * PAGE_TOKENS)
    assert [model.match_prefix(prompt) for prompt in (pinned, oldest, recent)] == [256, 64, 256]
    assert server.get_metrics()["attnd_prefix_evicted_bytes_total"] == 3 << 16
    model.open_sequence().reserve(12 * PAGE_TOKENS)
    assert [run_prompt(model, prompt) for prompt in (pinned, recent)] == [256, 0]
    assert (model.unpin_prefix(pinned), client.info().used_pages) == (256, 0)
    model.pin_prefix(recent)
    client.delete_model("m")
    assert (client.info().used_pages, server.get_metrics()["attnd_prefix_idle_bytes"]) == (0, 0)


def test_client_renews_its_pin_until_destroyed(start_server):
    server = start_server("--lease=1s")
    client = attnd.connect(server.address)
    model = create_model(client)
    run_prompt(model, TOKEN_IDS)
    assert model.pin_prefix(TOKEN_IDS) == 256
    # This sequence is newer than the pin, so without renewal the pin would expire no later.
    model.open_sequence().detach()
    wait_until(lambda: server.get_metrics()["attnd_expired_sequences_total"] > 0)
    assert client.info().used_pages == 4
    assert "pin" in server.run_attnctl("sequences").stdout.split()
    del model, client
    wait_until(lambda: server.get_metrics()["attnd_pages_used"] == 0)


def test_hit_counts_against_tenant_quota(start_server, tmp_path):
    (tmp_path / "tokens").write_text("ada 0123456789abcdef 320KiB")
    server = start_server(f"--tokens={tmp_path}/tokens")
    model = create_model(attnd.connect(server.address, token="0123456789abcdef"))
    run_prompt(model, TOKEN_IDS)
    with model.open_sequence() as sequence:
        sequence.reserve(2 * PAGE_TOKENS)
        assert model.open_sequence(TOKEN_IDS).length() == 0
        with raises_status("RESOURCE_EXHAUSTED", "quota"):
            model.pin_prefix(TOKEN_IDS)
    assert run_prompt(model, TOKEN_IDS) == 256


def test_invalid_token_ids_and_salts_are_rejected_and_longest_prompt_is_accepted(client):
    model = create_model(client)
    for token_ids, salt, pattern in [
        ([-1], "", "ids from -1"),
        ([2**32], "", "expected 0 to 4294967295"),
        ([1.5], "", "64-bit integer"),
        ([1], 5, "salt is a int"),
        ([1], "x" * 257, "salt's length is 257"),
        (np.zeros(2**22 + 1, int), "", "the number of ids is 4194305"),
    ]:
        with raises_status("INVALID_ARGUMENT", pattern):
            model.open_sequence(token_ids, salt)
    assert model.open_sequence(np.full(2**22, 2**32 - 1)).named_tokens == 2**22

    sequence = model.open_sequence([1, 2])
    stale_copy = model.adopt(sequence.handle)
    sequence.extend_tokens([3])
    with raises_status("FAILED_PRECONDITION", "the 3 already registered"):
        stale_copy.extend_tokens([4])


def test_batch_reads_shared_cached_prefix_once(server, client):
    model = client.create_model("m", [attnd.Layer(8, 8, 128)], "f32", fingerprint="a")
    token_ids = np.arange(1025)
    zeros = np.zeros((1024, 8, 128), np.float32)
    model.append(0, model.open_sequence(token_ids), zeros, zeros + 1)
    batch = [model.open_sequence(token_ids) for _ in range(3)]
    out = model.decode(0, batch, zeros[:3], zeros[:3], zeros[:3] + 1026)
    assert np.allclose(out, 2)
    metrics = server.get_metrics()
    bytes_per_token = 8192
    assert metrics['attnd_read_bytes_saved_total{backend="cpu"}'] == 2 * 1024 * bytes_per_token
    assert metrics['attnd_read_bytes_total{backend="cpu"}'] == (1024 + 3) * bytes_per_token
