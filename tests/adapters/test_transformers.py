"""The transformers adapter matches eager attention, and rejects what it cannot compute exactly."""

import copy
import dataclasses
import pickle

import peft
import pytest
import torch
import transformers
from conftest import raises_status
from small_models import (
    BASE_CONFIG,
    GEMMA_4_CONFIG,
    MIXED_WINDOW_CONFIG,
    MLA_CONFIG,
    SHARED_KV_CONFIG,
    assert_generation_matches_eager,
    assert_same_generation,
    generate,
    make_batch,
    make_gemma_3_with_vision,
    make_model,
)
from transformers import DynamicCache
from transformers.models.bloom.modeling_bloom import build_alibi_tensor
from transformers.models.gemma3.modeling_gemma3 import create_masks_for_vision_model

import attnd
from attnd.transformers import attach, detach
from attnd.transformers._mask import MaskSpec


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 64, "init_std": 0.2}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", MIXED_WINDOW_CONFIG | {"use_sliding_window": True}),
        ("qwen3", {"head_dim": 16}),
        ("phi3", {}),
        ("deepseek_v3", MLA_CONFIG),
        ("deepseek_v3", MLA_CONFIG | {"q_lora_rank": None, "rope_interleave": False}),
        ("gemma3n_text", SHARED_KV_CONFIG),
        ("gemma4_text", GEMMA_4_CONFIG),
        ("gemma3_text", MIXED_WINDOW_CONFIG | {"head_dim": 24, "query_pre_attn_scalar": 9}),
    ],
)
def test_model_families_match_eager_attention(client, model_type, overrides):
    output = assert_generation_matches_eager(
        client, make_model(model_type, **overrides), make_batch(150, 3, 21)
    )
    assert client.info().sequences == 3
    del output
    assert client.info().used_pages == 0


def test_attach_without_client_uses_embedded_engine():
    model, inputs = make_model("mistral", sliding_window=8), make_batch(70, 3)
    expected = generate(model, inputs, num_beams=2)
    engine_model = attach(model)
    free_token_count = engine_model.free_tokens()
    actual = generate(model, inputs, num_beams=2)
    assert_same_generation(actual, expected)
    assert engine_model.free_tokens() < free_token_count


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("deepseek_v3", MLA_CONFIG),
        ("gemma3n_text", SHARED_KV_CONFIG),
        ("gemma4_text", GEMMA_4_CONFIG),
        ("mistral", {"sliding_window": 8}),
    ],
)
def test_context_sharded_across_servers_matches_eager_attention(
    start_server, model_type, overrides
):
    cluster = attnd.connect_all([start_server().address for _ in range(2)], split=40)
    assert_generation_matches_eager(
        cluster, make_model(model_type, **overrides), make_batch(150, 3, 21), num_beams=2
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "num_return_sequences": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
    ],
)
def test_generation_modes_match_eager_attention(client, options):
    assert_generation_matches_eager(
        client, make_model("mistral", sliding_window=8), make_batch(70, 5), **options
    )


@pytest.mark.parametrize(
    ("model_type", "overrides", "ablation"),
    [
        ("mistral", {"sliding_window": 8}, {"window": None}),
        ("qwen2", MIXED_WINDOW_CONFIG | {"use_sliding_window": True}, {"window": None}),
        ("phi3", {"sliding_window": 8}, {"window": None}),
        ("gemma2", MIXED_WINDOW_CONFIG | {"attn_logit_softcapping": 1.0}, {"softcap": None}),
        ("gemma2", MIXED_WINDOW_CONFIG, {"window": None}),
        ("gemma3_text", MIXED_WINDOW_CONFIG | {"query_pre_attn_scalar": 4}, {"scale": None}),
        ("gemma3n_text", SHARED_KV_CONFIG, {"kv_from_layer": {2: 0, 3: 1}}),
        ("gpt_oss", MIXED_WINDOW_CONFIG | {"num_local_experts": 4}, {"sinks": ()}),
        ("llama4_text", {"attention_chunk_size": 8, "intermediate_size_mlp": 64}, {"chunk": None}),
        ("deepseek_v3", MLA_CONFIG, {"scale": None}),
    ],
)
def test_attention_variants_match_eager_and_differ_when_ablated(
    client, monkeypatch, model_type, overrides, ablation
):
    """`ablation` maps a `Layer` field to a wrong value, or to a {correct: wrong} dict."""
    model = make_model(model_type, **{"head_dim": 16} | overrides)
    correct_output = assert_generation_matches_eager(client, model, make_batch(150, 3, 21))
    create_model = client.create_model

    def ablate_layer(layer):
        ((field, value),) = ablation.items()
        value = value.get(getattr(layer, field)) if isinstance(value, dict) else value
        return dataclasses.replace(layer, **{field: value})

    monkeypatch.setattr(
        client,
        "create_model",
        lambda _, layers, *args, **options: create_model(
            "ablated", map(ablate_layer, layers), *args, **options
        ),
    )
    attach(model, client)
    ablated_output = generate(model, make_batch(150, 3, 21))
    assert (ablated_output.logits[0] - correct_output.logits[0]).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("model_type", "overrides", "values_per_token"),
    [
        ("deepseek_v3", MLA_CONFIG, 2 * (32 + 16)),
        ("gemma3n_text", SHARED_KV_CONFIG, 4 * 2 * (16 + 16)),
    ],
)
def test_mla_and_shared_kv_caches_are_stored_once(client, model_type, overrides, values_per_token):
    model = make_model(model_type, **overrides)
    expected = generate(model, make_batch(5))
    attach(model, client)
    cache = model(**make_batch(64)).cache
    info = client.info()
    assert info.cache_bytes - info.free_bytes == 64 * values_per_token * 4
    assert all(layer.keys is None for layer in cache.layers)
    detach(model)
    assert_same_generation(generate(model, make_batch(5)), expected)


def test_gemma_3_attends_bidirectionally_within_images(client, monkeypatch):
    model = make_gemma_3_with_vision()
    inputs = make_batch(70, 30)
    ids = inputs["input_ids"].clamp_(max=99)
    ids[0, 5:21] = ids[0, 50:66] = ids[1, 53:69] = 100
    inputs |= {"token_type_ids": (ids == 100).long(), "pixel_values": torch.randn(3, 3, 16, 16)}
    with torch.no_grad():
        expected = model(**inputs).logits
        correct_output = assert_generation_matches_eager(client, model, inputs)
        non_padding_mask = inputs["attention_mask"].bool()
        torch.testing.assert_close(
            model(**inputs).logits[non_padding_mask], expected[non_padding_mask], atol=2e-4, rtol=0
        )
    monkeypatch.setattr(MaskSpec, "get_spans", lambda *_: None)
    assert (generate(model, inputs).logits[0] - correct_output.logits[0]).abs().max() > 1e-2


def test_spans_work_in_prompt_shorter_than_window(client):
    model = make_model("gemma3_text", head_dim=16, **MIXED_WINDOW_CONFIG | {"sliding_window": 64})
    ids = make_batch(9)["input_ids"]
    block_ids = torch.tensor([[-1, 0, 0, 0, 1, 1, -1, -1, -1]])

    def compute_logits():
        masks = create_masks_for_vision_model(
            model.config, torch.zeros(1, 9, 1), None, None, None, block_ids
        )
        return model(ids, attention_mask=masks).logits

    expected = compute_logits()
    attach(model, client)
    torch.testing.assert_close(compute_logits(), expected, atol=2e-4, rtol=0)
    block_ids[0, 7] = 0
    with pytest.raises(attnd.Error, match="whole spans"):
        compute_logits()


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("mistral", {"sliding_window": 8}),
        ("deepseek_v3", MLA_CONFIG),
        ("gemma3n_text", SHARED_KV_CONFIG),
    ],
)
@pytest.mark.parametrize("is_assistant_attached", [False, True])
def test_assisted_generation_matches_unassisted_generation(
    client, model_type, overrides, is_assistant_attached
):
    model = make_model(model_type, **{"head_dim": 16} | overrides)
    assistant = copy.deepcopy(model)
    with torch.no_grad():
        for weights in assistant.parameters():
            weights *= 1 + 0.05 * torch.randn_like(weights)  # Only some drafts then match.
    assistant.generation_config.assistant_confidence_threshold = 0
    assistant.generation_config.num_assistant_tokens = 4
    expected = generate(model, make_batch(40), max_new_tokens=30)
    attach(model, client)
    if is_assistant_attached:
        attach(assistant, client)
    pass_calls = []
    model.register_forward_hook(lambda *_: pass_calls.append(1))
    assert_same_generation(
        generate(model, make_batch(40), max_new_tokens=30, assistant_model=assistant), expected
    )
    assert 6 < len(pass_calls) < 30, "expected both accepted and rejected drafts"


def test_attach_accepts_separate_k_and_v_types(client):
    server_model = attach(make_model(), client, kv_type="int4", k_type=torch.int8)
    layer = server_model.layers[1]
    assert (server_model.kv_type, layer.k_type, layer.v_type) == ("int4", "int8", None)


def test_failed_second_attach_keeps_first_attachment(client):
    model = make_model("deepseek_v3", **MLA_CONFIG)
    expected = assert_generation_matches_eager(client, model, make_batch(9))
    with pytest.raises(attnd.Error, match="V is part of K"):
        attach(model, client, v_type="int8")
    actual = generate(model, make_batch(9))
    assert_same_generation(actual, expected)
    assert client.info().sequences == 2


@pytest.mark.parametrize("heads", [1, 8, 12, 71])
def test_alibi_slopes_match_bloom(heads):
    bias = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)
    torch.testing.assert_close(torch.tensor(attnd.alibi_slopes(heads)), bias[:, 0, 1])


def test_rejected_draft_tokens_are_truncated_from_cache(client):
    ids = make_batch(6)["input_ids"].repeat(1, 4)
    assert_generation_matches_eager(
        client, make_model(), {"input_ids": ids}, prompt_lookup_num_tokens=3
    )


def test_second_turn_stores_no_padding(client):
    model, eager_model = (make_model("mistral", sliding_window=8) for _ in range(2))
    attach(model, client)
    cache = DynamicCache()
    first_turn, second_turn = make_batch(9, 4), make_batch(2, 6, seed=1)
    reply = generate(model, first_turn, cache=cache).sequences
    mask = torch.cat(
        [
            first_turn["attention_mask"],
            torch.ones(2, 12, dtype=torch.long),
            second_turn["attention_mask"],
        ],
        dim=1,
    )
    mask[0, 15:21] = 0  # This simulates a row that finished early.
    ids = torch.cat([reply, second_turn["input_ids"]], dim=1)
    second_output = generate(model, {"input_ids": ids, "attention_mask": mask}, cache=cache)

    for row, sequence in enumerate(cache.layers[0].batch_cache.sequences):
        unbatched_output = generate(eager_model, {"input_ids": ids[row][mask[row].bool()][None]})
        torch.testing.assert_close(
            torch.stack(second_output.logits)[:, row],
            torch.cat(unbatched_output.logits),
            atol=2e-4,
            rtol=0,
        )
        assert sequence.length(1) == mask[row].sum() + 11


def test_deep_copy_of_cache_forks_it(client):
    model = make_model()
    inputs = make_batch(30)
    expected = generate(model, inputs)
    attach(model, client)
    with torch.no_grad():
        prefix = model(inputs["input_ids"][:, :20]).cache
    for _ in range(2):
        assert_same_generation(generate(model, inputs, cache=copy.deepcopy(prefix)), expected)
    assert prefix.get_seq_length() == 20


def test_pass_that_fails_in_later_layer_is_rolled_back(client):
    model = make_model()
    ids = make_batch(10)["input_ids"]
    expected = model(ids).logits
    attach(model, client)
    cache = model(ids[:, :6]).cache
    hook = model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(ids[:, :3], cache=cache)
    hook.remove()
    torch.testing.assert_close(
        model(ids[:, 6:], cache=cache).logits, expected[:, 6:], atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("model_type", "overrides", "pattern"),
    [
        ("llama", {"sliding_window": 8}, "LlamaForCausalLM.*disagree"),
        ("bloom", {}, "BloomForCausalLM.*bypasses"),
        ("diffllama", {}, "DiffLlamaForCausalLM.*own cache"),
    ],
)
def test_attach_rejects_unsupported_model_with_class_name(client, model_type, overrides, pattern):
    model = make_model(model_type, **overrides)
    expected = generate(model, make_batch(5))
    with pytest.raises(attnd.Error, match=f"UNIMPLEMENTED.*{pattern}"):
        attach(model, client)
    assert_same_generation(generate(model, make_batch(5)), expected)


def test_unsupported_calls_are_rejected_and_leave_cache_usable(client):
    model = make_model(attention_dropout=0.1)
    ids = make_batch(6)["input_ids"]
    local_cache = make_model(num_key_value_heads=4)(ids).cache
    attach(model, client)
    remote_cache = model(ids).cache
    masked_first_token = torch.tensor([[0] + [1] * 11])
    for pattern, call in [
        ("4D", lambda: model(ids, attention_mask=torch.zeros(1, 1, 6, 6))),
        (
            "not causal",
            lambda: model(ids, position_ids=torch.arange(6)[None] % 3, use_cache=False),
        ),
        ("output_attentions", lambda: model(ids, output_attentions=True)),
        (
            "StaticCache",
            lambda: model.generate(ids, max_new_tokens=1, cache_implementation="static"),
        ),
        ("K and V of shapes", lambda: model(ids, cache=local_cache)),
        ("attached to it", lambda: make_model()(ids, cache=remote_cache)),
        ("differs", lambda: model(ids, cache=remote_cache, attention_mask=masked_first_token)),
        ("gradients", lambda: model(ids).logits.sum().backward()),
        ("dropout", lambda: model.train()(ids)),
    ]:
        with pytest.raises(attnd.Error, match=pattern):
            call()
    torch.testing.assert_close(
        model.eval()(ids, cache=remote_cache).logits,
        make_model()(ids.repeat(1, 2)).logits[:, 6:],
        atol=2e-4,
        rtol=0,
    )


def test_rejected_call_leaves_cache_local(client):
    model, cache, ids = make_model(), DynamicCache(), make_batch(6)["input_ids"]
    attach(model, client)
    with raises_status("UNIMPLEMENTED", "output_attentions"):
        model(ids, cache=cache, output_attentions=True)
    detach(model)
    assert model(ids, cache=cache).cache.layers[0].keys.shape[2] == 6


def test_cache_type_changes_after_model_cast(client):
    model, eager_model = (
        make_model("gpt_oss", **MIXED_WINDOW_CONFIG, num_local_experts=4).bfloat16()
        for _ in range(2)
    )
    attach(model, client)
    bf16_cache = model(**make_batch(5)).cache
    expected = generate(eager_model.float(), make_batch(30))
    assert_same_generation(generate(model.float(), make_batch(30)), expected)
    with raises_status("INVALID_ARGUMENT", r"\(bf16\), not to .*\(f32\)"):
        model(make_batch(1)["input_ids"], cache=bf16_cache)
    with raises_status("UNIMPLEMENTED", "float64"):
        generate(model.double(), make_batch(30))
    assert_same_generation(generate(model.float(), make_batch(30)), expected)


def test_cast_is_rejected_when_cache_type_cannot_change(client):
    model = make_model().bfloat16()
    attach(model, client, name="named")
    expected = generate(model, make_batch(5))
    with raises_status("UNIMPLEMENTED", "from torch.bfloat16 to torch.float32.*name='named'"):
        generate(model.float(), make_batch(5))
    assert_same_generation(generate(model.bfloat16(), make_batch(5)), expected)
    with (
        raises_status("UNIMPLEMENTED", "bf16 cache would round"),
        torch.autocast("cpu", torch.float16),
    ):
        generate(model, make_batch(5))


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_deep_copy_of_model_is_attached_and_independent(client, share_prefixes):
    model, eager_model = (make_model("deepseek_v3", **MLA_CONFIG) for _ in range(2))
    attach(model, client, share_prefixes=share_prefixes)
    original = generate(model, make_batch(70))
    copied = copy.deepcopy(model)
    for variant in (copied, eager_model):
        variant.model.layers[0].self_attn.kv_b_proj.weight.detach().mul_(2)
    expected = generate(eager_model, make_batch(70))
    output = generate(copied, make_batch(70))
    assert_same_generation(output, expected)
    assert client.info().sequences == 2
    detach(copied)
    assert_same_generation(generate(pickle.loads(pickle.dumps(copied)), make_batch(70)), expected)
    assert_same_generation(generate(model, make_batch(70)), original)
    with pytest.raises(TypeError, match="detach"):
        pickle.dumps(model)


@pytest.mark.parametrize("auto_class_name", ["AutoModel", "AutoModelForSequenceClassification"])
@torch.no_grad()
def test_decoder_without_lm_head_matches_eager_attention(client, auto_class_name):
    config = transformers.Qwen3Config(**BASE_CONFIG, head_dim=16)
    auto_class = getattr(transformers, auto_class_name)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    right_padded = {name: tensor.flip(1) for name, tensor in make_batch(70, 9).items()}
    selected = right_padded["attention_mask"].bool() if auto_class_name == "AutoModel" else ...
    expected = model(**right_padded)[0][selected]
    attach(model, client)
    output = model(**right_padded)
    torch.testing.assert_close(output[0][selected], expected, atol=2e-4, rtol=0)
    assert client.info().sequences == 2


@pytest.mark.parametrize(
    ("model_type", "reason"), [("bert", "not causal"), ("bart", "encoder"), ("vit", "no input_ids")]
)
def test_attach_rejects_model_other_than_causal_decoder_with_reason(client, model_type, reason):
    sizes = {"encoder_layers": 1, "decoder_layers": 1} if model_type == "bart" else {}
    config = transformers.AutoConfig.for_model(model_type, **BASE_CONFIG | sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    with raises_status("UNIMPLEMENTED", reason):
        attach(model, client)
    assert (model.config._attn_implementation, model.training) == ("eager", True)


@pytest.mark.parametrize("logits_to_keep", [0, 3, 8])
@torch.no_grad()
def test_gemma_4_with_logits_to_keep_matches_eager_attention(client, logits_to_keep):
    model, inputs = make_model("gemma4_text", **GEMMA_4_CONFIG), make_batch(20, 5)
    non_padding_mask = inputs["attention_mask"].bool()[:, -logits_to_keep:]
    expected = model(**inputs, logits_to_keep=logits_to_keep).logits[non_padding_mask]
    attach(model, client)
    actual = model(**inputs, logits_to_keep=logits_to_keep).logits[non_padding_mask]
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("config_class", [peft.PrefixTuningConfig, peft.PromptTuningConfig])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_virtual_tokens_match_eager_attention(client, config_class):
    peft_model = peft.get_peft_model(
        make_model(), config_class(task_type="CAUSAL_LM", num_virtual_tokens=8)
    )
    assert_generation_matches_eager(client, peft_model.eval(), make_batch(70, 9), num_beams=2)
    with raises_status("UNIMPLEMENTED", "gradients"):
        peft_model(**make_batch(5)).logits.sum().backward()


@pytest.mark.parametrize(
    ("model_type", "overrides"), [("deepseek_v3", MLA_CONFIG), ("gemma4_text", GEMMA_4_CONFIG)]
)
@torch.no_grad()
def test_cache_filled_before_attach_is_uploaded(client, model_type, overrides):
    model, inputs = make_model(model_type, **overrides), make_batch(30, 27)
    expected = generate(model, inputs)
    prefix_inputs = {name: tensor[:, :6] for name, tensor in inputs.items()}
    cache = model(
        **prefix_inputs, position_ids=(prefix_inputs["attention_mask"].cumsum(1) - 1).clamp(0)
    ).cache
    attach(model, client)
    assert_same_generation(generate(model, inputs, cache=cache), expected)
    lengths = [sequence.length() for sequence in cache.layers[0].batch_cache.sequences]
    assert lengths == [30 + 11, 27 + 11]


def test_local_cache_whose_window_dropped_tokens_is_rejected(client):
    model, ids = make_model("mistral", sliding_window=8), make_batch(20)["input_ids"]
    cache = model(ids).cache
    attach(model, client)
    with raises_status("UNIMPLEMENTED", "dropped 13 of 20"):
        model(ids, cache=cache)


def test_detach_restores_eager_attention(client):
    model = make_model()
    expected = generate(model, make_batch(5))
    attach(model, client)
    attach(model, client, kv_type="f16")
    detach(model)
    assert_same_generation(generate(model, make_batch(5)), expected)
    assert model.config._attn_implementation == "eager"
