"""The transformers adapter recovers when its server loses sequences, or reports why it cannot."""

import copy

import pytest
import torch
from conftest import raises_status
from small_models import (
    GEMMA_4_CONFIG,
    add_lora,
    assert_same_generation,
    generate,
    make_batch,
    make_model,
    make_prompt,
    make_qwen_vl,
)

import attnd
from attnd.transformers import attach


@pytest.fixture
def restart_server(start_server):
    """A function that starts or restarts a server on a fixed address, and returns the address."""
    servers = []

    def restart():
        if servers:
            servers[-1].stop()
        servers.append(start_server(*(f"--listen={server.address}" for server in servers[:1])))
        return servers[0].address

    return restart


@pytest.fixture
def client(restart_server):
    return attnd.connect(restart_server())


def continue_conversation(model, output, mask):
    """Appends a padded turn to each row of `output`, and generates from its cache."""
    turn = make_batch(*[4, 7][: len(mask)], seed=1)
    reply_mask = torch.ones_like(output.sequences[:, mask.shape[1] :])
    inputs = {
        "input_ids": torch.cat([output.sequences, turn["input_ids"]], dim=1),
        "attention_mask": torch.cat([mask, reply_mask, turn["attention_mask"]], dim=1),
    }
    return generate(model, inputs, cache=output.cache, max_new_tokens=3)


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_conversation_continues_after_server_restart(
    client, restart_server, monkeypatch, share_prefixes
):
    monkeypatch.setattr("attnd.transformers._history._REPLAY_CHUNK_COLUMNS", 32)
    model, inputs = make_model("gemma4_text", **GEMMA_4_CONFIG), make_batch(70, 9)
    attach(model, client, share_prefixes=share_prefixes)
    first_output = generate(model, inputs, max_new_tokens=3)
    expected = continue_conversation(model, copy.deepcopy(first_output), inputs["attention_mask"])
    restart_server()
    assert_same_generation(generate(model, inputs, max_new_tokens=3), first_output)
    for output in (copy.deepcopy(first_output), first_output):
        assert_same_generation(
            continue_conversation(model, output, inputs["attention_mask"]), expected
        )


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=["fork", "crop"]
)
def test_generation_continues_after_restart_between_passes(client, restart_server, options):
    model, inputs = make_model("mistral", sliding_window=8), make_prompt(*[make_batch(6)] * 4)
    expected = generate(model, inputs, **options)
    attach(model, client)
    pass_count = 0

    def restart_after_first_pass(*_):
        nonlocal pass_count
        pass_count += 1
        if pass_count == 1:
            restart_server()

    model.register_forward_hook(restart_after_first_pass)
    assert_same_generation(generate(model, inputs, **options), expected)


def test_conversation_fails_over_when_its_server_stops(start_server):
    # The client waits for an unreachable server for at most the lease duration.
    servers = [start_server("--lease=1s") for _ in range(2)]
    cluster = attnd.connect_all([server.address for server in servers])
    model, inputs = make_model(), make_batch(20)
    mask = inputs["attention_mask"]
    expected = continue_conversation(model, generate(model, inputs, max_new_tokens=3), mask)
    attach(model, cluster)
    first_output = generate(model, inputs, max_new_tokens=3)
    (address,) = cluster.servers_of(first_output.cache.layers[0].batch_cache.sequences[0])
    next(server for server in servers if server.address == address).stop()
    assert_same_generation(continue_conversation(model, first_output, mask), expected)


@torch.no_grad()
def test_failed_truncation_is_retried_by_next_pass(client, monkeypatch):
    model, ids = make_model(), make_batch(10)["input_ids"]
    expected = model(ids).logits[:, 6:]
    attach(model, client)
    cache = model(ids).cache

    def fail_call(*_):
        raise attnd.Error("UNAVAILABLE", "the connection was reset")

    with monkeypatch.context() as patch:
        patch.setattr(attnd.Sequence, "truncate", fail_call)
        patch.setattr("attnd.transformers._retry._RECONNECT_TIMEOUT_SECONDS", 0.1)
        cache.crop(-4)
        with raises_status("UNAVAILABLE"):
            model(ids[:, 6:], cache=cache)
    torch.testing.assert_close(model(ids[:, 6:], cache=cache).logits, expected, atol=2e-4, rtol=0)


def test_lost_cache_that_cannot_be_replayed_raises_data_loss(client, restart_server):
    peft_model = add_lora(make_model())
    vision_model, image_inputs = make_qwen_vl()
    ids = make_batch(9)["input_ids"]
    attach(peft_model, client)
    attach(vision_model, client)
    caches_by_reason = {
        "inputs_embeds": peft_model(inputs_embeds=torch.ones(1, 9, 64)).cache,
        "adapters changed": peft_model(ids).cache,
        "image_grid_thw": vision_model(**image_inputs).cache,
    }
    peft_model.set_adapter("other")
    restart_server()
    for reason, cache in caches_by_reason.items():
        model = vision_model if reason == "image_grid_thw" else peft_model
        with raises_status("DATA_LOSS", f"KV cache was lost.*{reason}"):
            model(ids, cache=cache)

    peft_model.set_adapter("default")
    actual = peft_model(ids, cache=caches_by_reason["adapters changed"]).logits
    expected = add_lora(make_model())(ids.repeat(1, 2)).logits[:, 9:]
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
