"""The transformers adapter uses the prefix cache whenever that is correct, and only then."""

import copy
import sys

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter_from_state_dict
from small_models import (
    GEMMA_4_CONFIG,
    MIXED_WINDOW_CONFIG,
    MLA_CONFIG,
    SHARED_KV_CONFIG,
    add_lora,
    assert_same_generation,
    generate,
    make_batch,
    make_gemma_3_with_vision,
    make_model,
    make_prompt,
    make_qwen_vl,
)
from transformers import DynamicCache

from attnd.transformers import PrefixCacheWarning, attach

# A test fails on any PrefixCacheWarning that it does not expect.
pytestmark = pytest.mark.filterwarnings("error::attnd.transformers.PrefixCacheWarning")

PREFILL_SERIES = 'attnd_tokens_total{attention="%s",backend="cpu",phase="prefill"}'


class ModelPair:
    """An attached model, and a copy of it with eager attention as the reference."""

    def __init__(self, server, client, model, **options):
        self.server, self.model, self.eager = server, model, copy.deepcopy(model)
        self.layer_count = len(attach(model, client, **options).layers)

    def get_prefill_token_count(self):
        """Returns the server's total of prefill tokens, summed over all layers."""
        metrics = self.server.get_metrics()
        return sum(metrics[PREFILL_SERIES % attention] for attention in ("full", "window"))

    def count_skipped_tokens(self, inputs, **options):
        """Generates with both models and compares them. Returns the prompt tokens not prefilled."""
        initial_count = self.get_prefill_token_count()
        self.output = generate(self.model, inputs, **options)
        assert_same_generation(self.output, generate(self.eager, inputs, **options))
        prefilled_count = (self.get_prefill_token_count() - initial_count) / self.layer_count
        return inputs["attention_mask"].sum() - prefilled_count


@pytest.fixture
def make_pair(server, client):
    """A function that attaches a model with prefix sharing, and returns its `ModelPair`."""
    return lambda model: ModelPair(server, client, model, share_prefixes=True)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 8}),
        ("gemma3n_text", SHARED_KV_CONFIG),
        ("deepseek_v3", MLA_CONFIG),
        ("llama4_text", {"attention_chunk_size": 24, "intermediate_size_mlp": 64, "head_dim": 16}),
    ],
)
def test_cached_prompt_and_reply_are_skipped(make_pair, model_type, overrides):
    pair = make_pair(make_model(model_type, **overrides))
    system_prompt = make_batch(150)
    first_prompt = make_prompt(system_prompt, make_batch(60, seed=1))
    assert pair.count_skipped_tokens(first_prompt, prefill_chunk_size=200) == 0
    second_prompt = make_prompt(system_prompt, make_batch(355, seed=2))
    assert pair.count_skipped_tokens(second_prompt) == 128
    next_turn = make_prompt(pair.output.sequences, make_batch(9, seed=3))
    assert pair.count_skipped_tokens(next_turn) == 512


def test_gemma_4_skips_cached_prompt(make_pair):
    pair = make_pair(make_model("gemma4_text", **GEMMA_4_CONFIG))
    # The KV-sharing layers query only the last token, so they add no prefill tokens.
    pair.layer_count -= GEMMA_4_CONFIG["num_kv_shared_layers"]
    assert pair.count_skipped_tokens(make_batch(100), max_new_tokens=2) == 0
    assert pair.count_skipped_tokens(make_batch(100), max_new_tokens=2) == 64


def test_batch_skips_columns_cached_for_all_rows(make_pair):
    pair = make_pair(make_model("qwen2", **MIXED_WINDOW_CONFIG, use_sliding_window=True))
    assert pair.count_skipped_tokens(make_batch(200, 150)) == 0
    assert pair.count_skipped_tokens(make_batch(200, 150)) == 178 + 128
    pair.count_skipped_tokens(make_batch(200, 150), num_beams=2, max_new_tokens=70)
    pair.count_skipped_tokens(make_batch(200, 150), prefill_chunk_size=90)
    second_row = make_prompt(make_batch(200, 150)["input_ids"][1:, 50:])
    assert pair.count_skipped_tokens(second_row) == 128


def test_batch_with_uncached_row_records_no_hit(server, make_pair):
    pair, cached_ids = make_pair(make_model()), make_batch(100)["input_ids"]
    pair.count_skipped_tokens(make_prompt(cached_ids), max_new_tokens=1)
    batch = make_prompt(torch.cat([cached_ids, make_batch(100, seed=1)["input_ids"]]))
    assert pair.count_skipped_tokens(batch, max_new_tokens=1) == 0
    assert server.get_metrics()["attnd_prefix_hit_tokens_total"] == 0


def test_rejected_draft_tokens_are_not_published(make_pair):
    pair = make_pair(make_model())
    repetitive_prompt = make_prompt(*[make_batch(20)] * 6)
    for _ in range(2):
        pair.count_skipped_tokens(repetitive_prompt, prompt_lookup_num_tokens=5, max_new_tokens=80)
    assert pair.count_skipped_tokens(make_prompt(pair.output.sequences)) == 192


def test_model_with_different_weights_or_modules_misses_cache(make_pair):
    pair, inputs = make_pair(make_model()), make_batch(100)
    assert pair.count_skipped_tokens(inputs) == 0
    assert make_pair(make_model()).count_skipped_tokens(inputs) == 64
    other_weights = make_model()
    with torch.no_grad():
        other_weights.model.layers[0].self_attn.v_proj.weight[3, 5] += 1
    assert make_pair(other_weights).count_skipped_tokens(inputs) == 0
    other_rope = make_model(rope_parameters={"rope_type": "default", "rope_theta": 50})
    assert make_pair(other_rope).count_skipped_tokens(inputs) == 0
    rounded = make_model()
    rounded.model.rotary_emb.bfloat16().float()  # As `model.to(torch.bfloat16)` does.
    assert make_pair(rounded).count_skipped_tokens(inputs) == 0
    other_activation = make_model()
    other_activation.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    assert make_pair(other_activation).count_skipped_tokens(inputs) == 0

    for model in (pair.model, pair.eager):
        with torch.no_grad():
            model.model.layers[0].self_attn.v_proj.weight[7, 1] += 1
    assert [pair.count_skipped_tokens(inputs) for _ in range(2)] == [0, 64]


def test_prefixes_are_neither_used_nor_published_by_default(server, client, make_pair):
    sharing_pair, inputs = make_pair(make_model()), make_batch(100)
    private_pair = ModelPair(server, client, make_model())
    assert sharing_pair.count_skipped_tokens(inputs) == 0
    for model in (private_pair.model, private_pair.eager):
        model.model.layers[0].input_layernorm.variance_epsilon = 1.0  # The digest omits this.
    assert private_pair.count_skipped_tokens(inputs) == 0
    assert private_pair.count_skipped_tokens(make_batch(100, seed=1)) == 0
    assert sharing_pair.count_skipped_tokens(make_batch(100, seed=1)) == 0


@torch.inference_mode()
def test_write_to_inference_tensor_changes_salt(make_pair, monkeypatch):
    pair, inputs = make_pair(make_model()), make_batch(100)
    monkeypatch.delitem(sys.modules, "peft")  # Otherwise every tensor has a checksum.
    assert [pair.count_skipped_tokens(inputs) for _ in range(2)] == [0, 64]
    for model in (pair.model, pair.eager):
        model.model.layers[0].self_attn.v_proj.weight[5, 7] += 3
    assert pair.count_skipped_tokens(inputs) == 0


def test_peft_adapters_do_not_share_prefixes(make_pair):
    pair, inputs = make_pair(add_lora(make_model())), make_batch(100)

    def set_adapter(name):
        for model in (pair.model, pair.eager):
            model.set_adapter(name)

    assert pair.count_skipped_tokens(inputs) == 0
    first_output = pair.output
    set_adapter("other")
    assert pair.count_skipped_tokens(inputs) == 0
    # A cache that two adapters have filled must not be published for either of them.
    with pytest.warns(PrefixCacheWarning, match="changed during the conversation"):
        mixed_output = generate(
            pair.model,
            make_prompt(first_output.sequences, make_batch(5)),
            cache=first_output.cache,
            max_new_tokens=2,
        )
    set_adapter("default")
    mixed_output = generate(
        pair.model, make_prompt(mixed_output.sequences, make_batch(30)), cache=mixed_output.cache
    )
    assert pair.count_skipped_tokens(make_prompt(mixed_output.sequences)) == 64
    with pair.model.disable_adapter(), pair.eager.disable_adapter():
        assert pair.count_skipped_tokens(inputs) == 0
    with pytest.warns(PrefixCacheWarning, match="forward hook"):
        assert pair.count_skipped_tokens(inputs, adapter_names=["other"]) == 0


def test_peft_merge_and_hotswap_change_salt(make_pair):
    pair, inputs = make_pair(make_model()), make_batch(100)
    assert pair.count_skipped_tokens(inputs) == 0
    for model in (pair.model, pair.eager):
        add_lora(model).merge_and_unload()  # The same modules and tensors remain.
    assert [pair.count_skipped_tokens(inputs) for _ in range(2)] == [0, 64]

    pair = make_pair(add_lora(make_model()))
    assert pair.count_skipped_tokens(inputs) == 0
    for model in (pair.model, pair.eager):
        other_state = peft.get_peft_model_state_dict(model, adapter_name="other")
        renamed = {
            key.replace(".weight", ".default.weight"): weight for key, weight in other_state.items()
        }
        config = model.peft_config["other"]
        hotswap_adapter_from_state_dict(model, renamed, "default", config)
    assert pair.count_skipped_tokens(inputs) == 0


def add_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)


def replace_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda hidden, forward=mlp.forward: forward(hidden) + 1


@pytest.mark.parametrize(
    ("modify_model", "options", "reason"),
    [
        (add_hook, {}, "layers.0.mlp has a forward hook"),
        (replace_forward, {}, "layers.0.mlp.forward has been replaced"),
        (torch.nn.Module.train, {}, "training mode"),
        (torch.nn.Module.eval, {"position_ids": 2 * torch.arange(100)[None]}, "position_ids"),
        (torch.nn.Module.eval, {"use_cache": False}, "no cache"),
    ],
)
def test_uncacheable_prompt_warns_once_with_reason(make_pair, modify_model, options, reason):
    pair, inputs = make_pair(make_model()), make_batch(100)
    for model in (pair.model, pair.eager):
        modify_model(model)
    with pytest.warns(PrefixCacheWarning, match=reason) as caught:
        skipped_counts = [
            pair.count_skipped_tokens(inputs, max_new_tokens=1, **options) for _ in range(2)
        ]
    assert (skipped_counts, len(caught)) == ([0, 0], 1)
    assert make_pair(make_model()).count_skipped_tokens(inputs) == 0


@torch.no_grad()
def test_cache_hit_ignores_rope_deltas_of_earlier_image(make_pair):
    model, image_inputs = make_qwen_vl()
    pair, inputs = make_pair(model), make_batch(150)
    assert [pair.count_skipped_tokens(inputs) for _ in range(2)] == [0, 128]
    with pytest.warns(PrefixCacheWarning, match="as after an image"):
        assert pair.count_skipped_tokens(image_inputs) == 0
    assert model.model.rope_deltas.any()

    initial_count, ids = pair.get_prefill_token_count(), make_batch(200)["input_ids"]
    actual, expected = (variant(ids[:, :150], logits_to_keep=1) for variant in (model, pair.eager))
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=0)
    assert pair.get_prefill_token_count() - initial_count == (150 - 128) * pair.layer_count
    # transformers shifts this pass by the stale offset, so its pages must not be published.
    with pytest.warns(PrefixCacheWarning, match="rope_deltas"):
        model(ids[:, 150:], cache=actual.cache)
    assert pair.count_skipped_tokens(make_prompt(ids)) == 128


@torch.no_grad()
def test_model_with_offset_default_positions_publishes_only_with_position_ids(make_pair):
    pair, inputs = make_pair(make_model("roberta", is_decoder=True)), make_batch(100)
    with pytest.warns(PrefixCacheWarning, match="position_ids is omitted"):
        pair.model(**inputs)  # RoBERTa then counts from pad_token_id + 1.
    assert [pair.count_skipped_tokens(inputs) for _ in range(2)] == [0, 64]


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
def test_prefixes_are_not_shared_across_rope_regimes(make_pair, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 1e4, "factor": 4.0}
    if rope_type == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
        rope |= {"original_max_position_embeddings": 120}
    max_positions = 480 if rope_type == "longrope" else 120
    pair = make_pair(make_model(rope_parameters=rope, max_position_embeddings=max_positions))
    short_prompt = make_batch(100)
    with pytest.warns(PrefixCacheWarning, match="RoPE"):
        assert pair.count_skipped_tokens(short_prompt, max_new_tokens=40) == 0
    long_prompt = make_prompt(pair.output.sequences)
    assert pair.count_skipped_tokens(long_prompt) == 0
    assert pair.count_skipped_tokens(long_prompt) == (128 if rope_type == "longrope" else 0)
    assert pair.count_skipped_tokens(short_prompt) == 64


def test_salt_depends_on_images(make_pair):
    pair = make_pair(make_gemma_3_with_vision())
    ids = make_batch(150)["input_ids"].clamp_(max=99)
    ids[0, 56:72] = 100
    first_image, second_image = torch.randn(2, 1, 3, 16, 16)

    def make_image_prompt(ids, *images):
        return make_prompt(ids) | {
            "token_type_ids": (ids == 100).long(),
            "pixel_values": torch.cat(images),
        }

    for image, expected_count in [(first_image, 0), (second_image, 0), (first_image, 128)]:
        assert pair.count_skipped_tokens(make_image_prompt(ids, image)) == expected_count
    # The only full page of this prompt ends inside the image.
    assert pair.count_skipped_tokens(make_image_prompt(ids[:, :100], first_image)) == 0
    for expected_count in (0, 256):
        batch = make_image_prompt(ids.repeat(2, 1), second_image, first_image)
        assert pair.count_skipped_tokens(batch) == expected_count


def test_full_outputs_or_custom_positions_skip_no_tokens(make_pair):
    pair, inputs = make_pair(make_model()), make_batch(100)
    pair.count_skipped_tokens(inputs)
    with pytest.warns(PrefixCacheWarning, match="all of a prompt's tokens"):
        assert pair.count_skipped_tokens(inputs, output_hidden_states=True) == 0

    @torch.no_grad()
    def compare_logits(**options):
        actual, expected = (
            model(**inputs, cache=DynamicCache(), **options).logits
            for model in (pair.model, pair.eager)
        )
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)

    compare_logits()
    compare_logits(logits_to_keep=50)
    with pytest.warns(PrefixCacheWarning, match="position_ids"):
        compare_logits(logits_to_keep=1, position_ids=2 * torch.arange(100)[None])
    assert pair.count_skipped_tokens(inputs) == 64


def test_failed_pass_after_cache_hit_leaves_cache_empty(make_pair):
    pair, inputs = make_pair(make_model()), make_batch(100)
    pair.count_skipped_tokens(inputs)
    cache = DynamicCache()
    inputs["input_ids"][0, -1] = 10**6
    with pytest.raises(IndexError):
        pair.model(**inputs, cache=cache, logits_to_keep=1)
    assert cache.get_seq_length() == 0
