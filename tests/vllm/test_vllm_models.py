"""vLLM on attnd agrees with eager transformers, for small random models with each feature."""

import collections
import re

import pytest
import torch
from conftest import Server
from small_models import GEMMA_4_CONFIG, MIXED_WINDOW_CONFIG, MLA_CONFIG, make_batch, make_model
from transformers.models.bloom import modeling_bloom
from vllm_support import (
    LOGPROB_TOLERANCE,
    LONG_TEST_MARKS,
    EngineLauncher,
    assert_matches_greedy_search,
    compute_logprob_errors,
    compute_logprobs,
)

import attnd

pytestmark = LONG_TEST_MARKS

# A prompt takes several steps, and the pool holds only about half of the requests.
ENGINE_OPTIONS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "max_model_len": 160,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 8,
    "num_gpu_blocks_override": 20,
}
GREEDY = {"temperature": 0, "max_tokens": 40}
GEMMA_2_CONFIG = MIXED_WINDOW_CONFIG | {
    "sliding_window": 24,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "attn_logit_softcapping": 2.0,
}
GPT_OSS_CONFIG = MIXED_WINDOW_CONFIG | {
    "head_dim": 16,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
DEEPSEEK_CONFIG = MLA_CONFIG | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic"}
CHUNKED_CONFIG = {
    "attention_chunk_size": 32,
    "head_dim": 16,
    "intermediate_size_mlp": 64,
    "interleave_moe_layer_step": 3,  # No layer has experts.
}


def make_random_ids(length, seed):
    return make_batch(length, seed=seed)["input_ids"][0].tolist()


SHARED_PREFIX = make_random_ids(50, seed=100)
GREEDY_REQUESTS = [
    GREEDY | {"prompt_ids": SHARED_PREFIX * (index % 3 > 0) + make_random_ids(length, index)}
    for index, length in enumerate([1, 14, 30, 47, 5, 64, 33, 16])
]


@pytest.fixture(scope="module")
def launcher():
    launcher = EngineLauncher()
    yield launcher
    launcher.stop()


@pytest.fixture(scope="module")
def pool_server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("vllm"), "--page_tokens=16", "--cache_size=64MiB")
    yield server
    server.stop()


@pytest.fixture
def run_vllm(launcher, pool_server, tmp_path):
    """A function that runs requests on a transformers model. Other arguments go to `vllm.LLM`."""

    def run(model, requests=GREEDY_REQUESTS, env=None, **options):
        model.save_pretrained(tmp_path)
        options = ENGINE_OPTIONS | options | {"model": str(tmp_path)}
        env = {"ATTND_SERVER": pool_server.address} | (env or {})
        return launcher.run_engine(options, requests, **env)

    return run


def assert_matches_under_preemption(model, result):
    assert len(result["completions"]) == len(GREEDY_REQUESTS)
    for completion in result["completions"]:
        assert len(completion["token_ids"]) == GREEDY["max_tokens"]
        assert_matches_greedy_search(model, **completion)
    assert result["preemption_count"] > 0
    assert result["cached_token_count"] > 0


def compute_errors(model, result):
    return torch.cat([compute_logprob_errors(model, **item)[0] for item in result["completions"]])


def compute_mean_error(model, result):
    return compute_errors(model, result).mean()


def assert_differs(model, result):
    """Checks that the comparison would detect that a feature is missing, as it is in `model`."""
    assert compute_errors(model, result).max() > 100 * LOGPROB_TOLERANCE


def test_window_and_softcap(run_vllm):
    model = make_model("gemma2", **GEMMA_2_CONFIG)
    result = run_vllm(model)
    assert_matches_under_preemption(model, result)
    for change in ({"sliding_window": 25}, {"attn_logit_softcapping": None}):
        assert_differs(make_model("gemma2", **GEMMA_2_CONFIG | change), result)


def test_shared_kv_and_groups_with_different_block_sizes(run_vllm):
    model = make_model("gemma4_text", **GEMMA_4_CONFIG)
    assert_matches_under_preemption(model, run_vllm(model))


def test_alibi(run_vllm, monkeypatch):
    model = make_model("bloom")
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()  # As in vLLM. transformers approximates it.
    result = run_vllm(model)
    assert_matches_under_preemption(model, result)
    monkeypatch.setattr(modeling_bloom, "_get_alibi_slopes", lambda count, _: torch.zeros(count))
    assert_differs(model, result)


def test_sinks_and_experts_on_two_tensor_parallel_ranks(run_vllm):
    model = make_model("gpt_oss", **GPT_OSS_CONFIG)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "bias")):
            torch.nn.init.normal_(parameter, std=3 if name.endswith("sinks") else 0.2)
    result = run_vllm(model, tensor_parallel_size=2)
    assert_matches_under_preemption(model, result)
    for layer in model.model.layers:
        torch.nn.init.constant_(layer.self_attn.sinks, -1e4)
    assert_differs(model, result)


def test_latent_attention_and_shared_experts(run_vllm, pool_server):
    model = make_model("deepseek_v3", **DEEPSEEK_CONFIG)
    model.model.layers[1].mlp.gate.e_score_correction_bias.data.normal_(std=0.2)
    assert_matches_under_preemption(model, run_vllm(model))
    (name,) = re.findall(r"vllm-deepseek_v3-\w+", pool_server.run_attnctl("models").stdout)
    layer = attnd.connect(pool_server.address).get_model(name).layers[0]
    assert (layer.kv_heads, layer.qk_dim, layer.v_from_k) == (1, 32 + 16, True)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "olmoe"])
def test_softmax_routed_experts(run_vllm, model_type):
    """vLLM has its own Qwen3-MoE, and runs OLMoE through transformers' modules."""
    model = make_model(model_type, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    assert_matches_under_preemption(model, run_vllm(model))


def test_full_and_window_layers_in_one_group(run_vllm):
    model = make_model("gemma2", **GEMMA_2_CONFIG)
    assert_matches_under_preemption(model, run_vllm(model, disable_hybrid_kv_cache_manager=True))


def test_bfloat16_is_as_accurate_as_eager_attention(run_vllm):
    model = make_model().bfloat16()
    result = run_vllm(model, dtype="bfloat16")
    assert result["preemption_count"] > 0
    eager_completions = []
    for completion in result["completions"]:
        prompt_ids, token_ids = completion["prompt_ids"], completion["token_ids"]
        logprobs = compute_logprobs(model, prompt_ids, token_ids)[range(len(token_ids)), token_ids]
        eager_completions.append(completion | {"logprobs": logprobs.tolist()})
    exact_model = make_model()
    exact_model.load_state_dict(model.state_dict())
    eager_error = compute_mean_error(exact_model, {"completions": eager_completions})
    assert compute_mean_error(exact_model, result) < 1.25 * eager_error


def test_quantized_pools_hold_more_blocks(run_vllm):
    model = make_model(head_dim=64, initializer_range=0.1)
    env = {"ATTND_SERVER": "embedded", "ATTND_CACHE_SIZE": "16MiB", "ATTND_BACKEND": "cpu"}
    results = {
        kv_type: run_vllm(model, env=env | {"ATTND_KV_TYPE": kv_type}, num_gpu_blocks_override=None)
        for kv_type in ("bf16", "int8", "int4")
    }
    # A block has 64 tokens, 2 layers, 2 KV heads, K and V, and 64 values of 2 bytes.
    assert results["bf16"]["block_count"] == (16 << 20) // (64 * 2 * 2 * 2 * 64 * 2)
    assert results["int8"]["block_count"] >= 1.8 * results["bf16"]["block_count"]
    assert results["int4"]["block_count"] >= 3 * results["bf16"]["block_count"]
    errors = {kv_type: compute_mean_error(model, result) for kv_type, result in results.items()}
    assert errors["bf16"] < errors["int8"] < 0.02 < errors["int4"] < 0.2


def test_sampling_parameters(run_vllm):
    model, prompt_ids = make_model(), make_random_ids(60, seed=0)
    first_id = int(compute_logprobs(model, prompt_ids, [0]).argmax())
    cases = {
        "greedy": {"prompt_logprobs": 0},
        "logit_bias": {"logit_bias": {first_id: -100, 7: 2.5}},
        "allowed_token_ids": {"allowed_token_ids": [3, 50, 99]},
        "penalties": {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 1},
        "stop": {"stop_token_ids": [9], "logit_bias": {9: 100}},
        "min_tokens": {"stop_token_ids": [9], "logit_bias": {9: 100}, "min_tokens": 5},
        "seed": {"temperature": 1, "seed": 1},
        "same_seed": {"temperature": 1, "seed": 1},
        "other_seed": {"temperature": 1, "seed": -2},
        "top_k": {"temperature": 2, "seed": 1, "top_k": 3},
        "top_p": {"temperature": 1, "seed": 1, "top_p": 0.5},
        "min_p": {"temperature": 1, "seed": 1, "min_p": 0.5},
    }
    requests = [GREEDY | {"prompt_ids": prompt_ids} | case for case in cases.values()]
    result = run_vllm(model, requests)
    assert result["preemption_count"] > 0
    completions = dict(zip(cases, result["completions"], strict=True))
    ids = {name: completion["token_ids"] for name, completion in completions.items()}
    logprobs = {name: compute_logprobs(model, prompt_ids, ids[name]).clone() for name in cases}
    for completion in completions.values():
        assert compute_logprob_errors(model, **completion)[0].max() <= LOGPROB_TOLERANCE

    (prompt_logprobs,) = result["prompt_logprobs"]
    errors, _ = compute_logprob_errors(model, prompt_ids[:1], prompt_ids[1:], prompt_logprobs)
    assert errors.max() <= LOGPROB_TOLERANCE

    logprobs["logit_bias"][:, [first_id, 7]] += torch.tensor([-100, 2.5])
    assert ids["logit_bias"] == logprobs["logit_bias"].argmax(dim=-1).tolist()
    allowed_ids = torch.tensor([3, 50, 99])
    best_indices = logprobs["allowed_token_ids"][:, allowed_ids].argmax(dim=-1)
    assert ids["allowed_token_ids"] == allowed_ids[best_indices].tolist()
    assert ids["penalties"] == search_with_penalties(model, prompt_ids, ids["penalties"])
    assert ids["stop"] == [9]
    assert ids["min_tokens"].index(9) == 5
    assert ids["greedy"] != ids["seed"] == ids["same_seed"] != ids["other_seed"]

    def get_better_probabilities(name):
        """Returns the probabilities of the tokens that are likelier than each sampled token."""
        sampled = logprobs[name][range(len(ids[name])), ids[name]]
        return logprobs[name].exp() * (logprobs[name] > sampled[:, None])

    assert set(get_better_probabilities("top_k").count_nonzero(dim=-1).tolist()) == {0, 1, 2}
    assert 0 < get_better_probabilities("top_p").sum(dim=-1).max() < 0.5
    best_probabilities = get_better_probabilities("min_p").amax(dim=-1)
    ratios = best_probabilities / torch.tensor(completions["min_p"]["logprobs"]).exp()
    assert 1 < ratios.max() <= 2


def search_with_penalties(model, prompt_ids, token_ids):
    """Returns the best token at each position of `token_ids`, with the test's three penalties."""
    all_logits = model(torch.tensor([prompt_ids + token_ids[:-1]])).logits[0].detach()
    best_ids = []
    for index, logits in enumerate(all_logits[len(prompt_ids) - 1 :]):
        for token_id in set(prompt_ids + token_ids[:index]):
            logits[token_id] *= 1.5 if logits[token_id] < 0 else 1 / 1.5
        for token_id, count in collections.Counter(token_ids[:index]).items():
            logits[token_id] -= 0.5 * count + 1
        best_ids.append(int(logits.argmax()))
    return best_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_dtype": "fp8"}, r"not support --kv-cache-dtype \(set ATTND_KV_TYPE"),
        ({"enable_lora": True}, "not support LoRA adapters"),
        ({"pipeline_parallel_size": 2}, "not support pipeline parallelism"),
        ({"runner": "pooling"}, "not support the pooling runner"),
        ({"block_size": 24}, "--block-size is 24; expected a multiple of attnd's page size, 16"),
        ({"num_gpu_blocks_override": 10**6}, r"has room for \d+ blocks, but vLLM needs 1000000"),
    ],
)
def test_unsupported_option_is_refused(run_vllm, options, message):
    with pytest.raises(RuntimeError, match=message):
        run_vllm(make_model(), **options)


@pytest.mark.parametrize(
    ("model_type", "overrides", "feature"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "layers with recurrent state"),
        ("llama4_text", CHUNKED_CONFIG, r"the layer \S+ \(ChunkedLocalAttention\)"),
        ("llama", {"quantization_config": FP8_CONFIG}, r"quantized weights \(fp8\)"),
    ],
)
def test_unsupported_model_is_refused(run_vllm, model_type, overrides, feature):
    with pytest.raises(RuntimeError, match=f"not support {feature}"):
        run_vllm(make_model(model_type, **overrides), dtype="bfloat16")


def test_shutdown_releases_pool_of_all_free_blocks(run_vllm, pool_server):
    result = run_vllm(make_model(), GREEDY_REQUESTS[:1], num_gpu_blocks_override=None)
    info = attnd.connect(pool_server.address).info()
    # A block has 16 tokens, 2 layers, 2 KV heads, K and V, and 16 values of 4 bytes.
    assert result["block_count"] == info.cache_bytes // (16 * 2 * 2 * 2 * 16 * 4)
    assert info.free_bytes == info.cache_bytes
