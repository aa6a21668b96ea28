"""Compares a pretrained model's logits through attnd with those of its eager attention."""

import itertools
import re
import runpy
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
import transformers
from conftest import ROOT

import attnd.transformers

DECODE_STEP_COUNT = 64
SENTENCE_TEMPLATE = (
    "The lighthouse keeper counted {n} ships that night, and wrote each name in her log. "
)
PROMPTS = {
    "short": ["The capital of France is"],
    "long": ["".join(SENTENCE_TEMPLATE.format(n=n) for n in range(45))],
    "padded": ["Hello", SENTENCE_TEMPLATE.format(n=3) * 3, "One, two, three, four,"],
}


@pytest.fixture(scope="module")
def model_name():
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
        try:
            transformers.AutoModelForCausalLM.from_pretrained(name)
        except OSError:
            continue
        return name
    pytest.skip("neither SmolLM2 nor GPT-2 can be downloaded")


def load_model(name, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation="eager"
    )


def generate_with_logits(model, inputs, forced_tokens=None):
    """Decodes greedily, and returns the new tokens, the logits of each step, and the cache.

    `forced_tokens` overrides the selected tokens (teacher forcing), but not the returned logits.
    """
    prompt_length = inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs,
        max_new_tokens=DECODE_STEP_COUNT,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        prefix_allowed_tokens_fn=None
        if forced_tokens is None
        else lambda row, ids: [forced_tokens[row, len(ids) - prompt_length]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert len(output.logits) == DECODE_STEP_COUNT
    return (
        output.sequences[:, prompt_length:],
        torch.stack(output.logits, dim=1).double(),
        output.cache,
    )


@torch.no_grad()
def compute_eager_logits(model, inputs, reply):
    """Returns the logits of each step that generated `reply`, computed in one forward pass."""
    ids = torch.cat([inputs["input_ids"], reply[:, :-1]], dim=1)
    mask = torch.cat([inputs["attention_mask"], torch.ones_like(reply[:, :-1])], dim=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    assert model.config._attn_implementation == "eager"
    output = model(
        ids, attention_mask=mask, position_ids=positions, logits_to_keep=DECODE_STEP_COUNT
    )
    return output.logits.double()


@pytest.mark.parametrize(
    ("backend", "prompt"),
    [
        pytest.param(*case, marks=() if case == ("cpu", "short") else pytest.mark.long)
        for case in itertools.product(["cpu", "vulkan"], PROMPTS)
    ],
)
def test_logits_match_eager_attention(
    request, start_server, model_name, backend, prompt, record_property
):
    env = request.getfixturevalue("lavapipe_env") if backend == "vulkan" else None
    client = attnd.connect(start_server(f"--backend={backend}", env=env).address)
    assert client.info().backend == backend
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS[prompt], padding=True, return_tensors="pt")
    assert prompt != "long" or 800 < inputs["input_ids"].shape[1] < 960

    model = load_model(model_name, torch.float32)
    attnd.transformers.attach(model, client)
    tokens, attnd_logits, cache = generate_with_logits(model, inputs)
    attnd.transformers.detach(model)
    reference_logits = compute_eager_logits(model, inputs, tokens)
    record_property("f32_largest_difference", (attnd_logits - reference_logits).abs().max().item())
    torch.testing.assert_close(attnd_logits, reference_logits, atol=1e-3, rtol=0)
    assert torch.equal(tokens, reference_logits.argmax(2))
    assert all(layer.keys is None for layer in cache.layers)
    stored_lengths = [sequence.length(0) for sequence in cache.layers[0].batch_cache.sequences]
    assert stored_lengths == (inputs["attention_mask"].sum(1) + DECODE_STEP_COUNT - 1).tolist()

    model = load_model(model_name, torch.bfloat16)
    eager_error = (compute_eager_logits(model, inputs, tokens) - reference_logits).norm()
    assert attnd.transformers.attach(model, client).kv_type == "bf16"
    attnd_error = (generate_with_logits(model, inputs, tokens)[1] - reference_logits).norm()
    record_property("bf16_error_ratio", (attnd_error / eager_error).item())
    assert attnd_error <= 1.5 * eager_error


@pytest.mark.long
def test_perplexity_stays_close_with_quantised_caches(client, model_name, record_property):
    """Measures 4,096 tokens of the King James Bible from Acts 20, in contexts of 2,048 tokens."""
    if shutil.which("bible") is None:
        pytest.skip("the text comes from Debian's bible-kjv, which is not installed")
    verses = subprocess.run(
        ["bible", "-l9999", "Acts20:1-28:31"], capture_output=True, text=True, check=True
    )
    text = re.sub(r"(?m)^ +\d+ ", "", verses.stdout)
    ids = transformers.AutoTokenizer.from_pretrained(model_name)(
        text, return_tensors="pt"
    ).input_ids
    model = load_model(model_name, torch.float32)
    contexts = ids[:, :4096].split(min(2048, model.config.max_position_embeddings), dim=1)

    def measure_perplexity(kv_type):
        attnd.transformers.attach(model, client, kv_type=kv_type)
        with torch.no_grad():
            return (
                torch.stack([model(ids, labels=ids).loss for ids in contexts]).mean().exp().item()
            )

    baseline = measure_perplexity("bf16")
    record_property("bf16_perplexity", baseline)
    assert baseline < 60
    for kv_type, max_increase in [("int8", 0.005), ("fp8", 0.02), ("int4", 0.05)]:
        relative_increase = measure_perplexity(kv_type) / baseline - 1
        record_property(f"{kv_type}_rise", relative_increase)
        assert relative_increase != 0
        assert relative_increase <= max_increase, kv_type


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs examples/generate.py, and returns its exit status and output.

    It runs in this process, which saves importing PyTorch again.
    """

    def run_script(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate.py", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
        return exit_info.value.code, capsys.readouterr()

    return run_script


def test_example_generates_text_and_prints_latencies(server, model_name, run_example):
    addresses = [f"--server={server.address}", f"--metrics={server.metrics_url}"]
    status, output = run_example(
        *addresses, f"--model={model_name}", "--tokens=16", "What is the capital of France?"
    )
    assert status == 0, output.err
    assert re.search(r"decode \(\d+ steps\)( +[\d.]+ µs){3}", output.out)
    assert "gpt2" in model_name or "Paris" in output.out


def test_example_reports_unavailable_model(tmp_path, monkeypatch, run_example):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    status, output = run_example()
    assert (status, "Cannot load" in output.err) == (3, True), output.err


@pytest.mark.long
def test_cached_prompt_and_reply_give_same_logits(server, client, model_name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    system_prompt = tokenizer("".join(SENTENCE_TEMPLATE.format(n=n) for n in range(20))).input_ids
    eager_model = load_model(model_name, torch.float32)
    model = load_model(model_name, torch.float32)
    attnd.transformers.attach(model, client, share_prefixes=True)
    hit_token_counts, context = [], system_prompt
    for question in ("Who counted?", "How many?", "And then?"):
        ids = torch.tensor([context + tokenizer(question).input_ids])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        reply, attnd_logits, _ = generate_with_logits(model, inputs)
        torch.testing.assert_close(
            attnd_logits, compute_eager_logits(eager_model, inputs, reply), atol=1e-3, rtol=0
        )
        hit_token_counts.append(
            server.get_metrics()["attnd_prefix_hit_tokens_total"] - sum(hit_token_counts)
        )
        # The second request shares only the system prompt, and the third continues the second.
        if len(hit_token_counts) == 2:
            context = ids[0].tolist() + reply[0].tolist()
    assert hit_token_counts == [0, len(system_prompt) // 64 * 64, (len(context) - 1) // 64 * 64]
