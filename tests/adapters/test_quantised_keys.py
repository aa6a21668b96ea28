"""Quantised KV caches stay accurate when keys have a large constant offset in some channels."""

from pathlib import Path

import numpy as np
import pytest

import attnd


@pytest.mark.parametrize("prefix_length", [5, 70])
def test_copy_between_servers_preserves_key_transform(start_server, prefix_length):
    source, destination = (
        attnd.connect(start_server().address).create_model("m", [attnd.Layer(4, 2, 64)], "int4")
        for _ in range(2)
    )
    generator = np.random.default_rng(0)
    q, k, v = (generator.standard_normal((100, heads, 64), np.float32) for heads in (4, 2, 2))
    k[..., :4] += 150
    original = source.open_sequence()
    source.prefill(0, original, q[:prefix_length], k[:prefix_length], v[:prefix_length])
    copied = destination.copy_sequence(original)

    remaining_qkv = (q[prefix_length:], k[prefix_length:], v[prefix_length:])
    out = destination.prefill(0, copied, *remaining_qkv)
    np.testing.assert_array_equal(out, source.prefill(0, original, *remaining_qkv))
    scores = np.einsum("thd,shd->ths", q.astype(float), k.repeat(2, axis=1)) / 8
    scores = np.where(np.tri(100, dtype=bool)[:, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    expected = np.einsum("ths,shd->thd", weights, v.repeat(2, axis=1))[prefix_length:]
    assert np.linalg.norm(out - expected) <= 0.14 * np.linalg.norm(expected)


@pytest.mark.long
def test_pythia_perplexity_stays_close_with_quantised_caches(client, record_property):
    """Measures perplexity on 256 tokens of the GNU General Public License, version 3."""
    import torch
    import transformers

    import attnd.transformers

    model_name = "EleutherAI/pythia-160m"
    license_file = Path("/usr/share/common-licenses/GPL-3")
    if not license_file.exists():
        pytest.skip(f"the text comes from {license_file}, which does not exist")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"{model_name} cannot be downloaded")
    text = " ".join(license_file.read_text()[400:4000].split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :256]

    def measure_perplexity(kv_type):
        attnd.transformers.attach(model, client, kv_type=kv_type)
        with torch.no_grad():
            return model(ids, labels=ids).loss.exp().item()

    baseline = measure_perplexity("f32")
    for kv_type, max_increase in [("int8", 0.02), ("fp8", 0.1), ("int4", 0.25)]:
        relative_increase = measure_perplexity(kv_type) / baseline - 1
        record_property(f"{kv_type}_rise", relative_increase)
        assert 0 < abs(relative_increase) <= max_increase, kv_type
