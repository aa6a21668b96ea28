"""Block pools through the Python client, on each transport and on the embedded engine."""

import time

import numpy as np
import pytest
import torch
from conftest import TRANSPORTS, expect_interrupt, raises_status, wait_until
from numpy_reference import compute_causal_attention, compute_relative_error
from sample_data import ONES, TINY_LAYER, generate_qkv

import attnd

LAYER = attnd.Layer(q_heads=4, kv_heads=2, qk_dim=32, v_dim=24)
WINDOWED_LAYER = attnd.Layer(q_heads=4, kv_heads=1, qk_dim=32, window=40)
LOST_POOL = "the block pool is lost"


@pytest.fixture(params=[*TRANSPORTS, "embedded"])
def every_transport(request):
    """Adds the embedded engine to the transports of conftest's fixture."""
    return request.param


@pytest.fixture
def any_client(every_transport, request):
    if every_transport == "embedded":
        return attnd.start_engine("256MiB", "cpu")
    return request.getfixturevalue("reused_server_client")


def assert_close(actual, expected):
    assert compute_relative_error(actual, expected) < 2e-5


def reserve_pool_of_sevens(client):
    """Returns a pool and a plan with one token whose V is 7, so that any query returns 7."""
    pool = client.create_model("pool-of-sevens", [TINY_LAYER], "f32").reserve_block_pool(2)
    plan = pool.plan_batch([[1]], [1], [1])
    assert plan.run_layer(0, None, ONES, 7 * ONES) is None
    return pool, plan


def assert_holds_seven(plan):
    np.testing.assert_allclose(plan.run_layer(0, ONES), 7, rtol=1e-6)


def test_forward_passes_with_layer_groups_match_reference(any_client):
    layers = [LAYER, WINDOWED_LAYER, LAYER]
    model = any_client.create_model("pool-groups", layers, "f32")
    pool = model.reserve_block_pool(12, [64, 128], layer_groups=[[0, 2], [1]])
    assert (pool.block_count, pool.block_tokens) == (12, (64, 128))
    tables_by_group = [np.array([[7, 0, 3], [11, 5, -1]], np.int32), np.array([[2, 9], [4, -1]])]
    qkv = [
        [generate_qkv(layer, 150, seed=2 * index + row) for row in range(2)]
        for index, layer in enumerate(layers)
    ]
    lengths = np.zeros(2, np.int64)
    for counts in ([100, 63], [30, 0], [1, 1], [1, 1]):
        lengths += counts
        plans = [
            pool.plan_batch(tables, lengths, counts, group)
            for group, tables in enumerate(tables_by_group)
        ]
        for index, layer in enumerate(layers):
            inputs, expected = [], []
            for (q, k, v), end, count in zip(qkv[index], lengths, counts, strict=True):
                inputs.append([x[end - count : end] for x in (q, k, v)])
                expected.append(
                    compute_causal_attention(inputs[-1][0], k[:end], v[:end], layer.window)
                )
            packed_qkv = map(np.concatenate, zip(*inputs, strict=True))
            out, lse = plans[index % 2].run_layer(index, *packed_qkv, return_lse=True)
            expected_out, expected_lse = map(np.concatenate, zip(*expected, strict=True))
            assert_close(out, expected_out)
            assert_close(lse, expected_lse)
    assert plans[0].kernel_seconds > 0


def test_large_step_finishes_its_writes_before_its_reads(any_client):
    layer = attnd.Layer(q_heads=8, kv_heads=8, qk_dim=128)
    pool = any_client.create_model("pool-large", [layer], "f32").reserve_block_pool(6)
    q, k, v = generate_qkv(layer, 330)  # With the output, these fill three request chunks.
    # The first row has the last ten tokens, and reads the blocks that the second row writes.
    plan = pool.plan_batch([[4, 2, 0, 1, 3, 5]] * 2, [330, 320], [10, 320])
    out = plan.run_layer(0, *(np.roll(x, 10, axis=0) for x in (q, k, v)))
    assert_close(np.roll(out, -10, axis=0), compute_causal_attention(q, k, v)[0])


def test_latent_layer_with_sinks_matches_sequence(any_client):
    layer = attnd.Layer(4, 1, 48, v_dim=32, v_from_k=True, sinks_per_step=True)
    model = any_client.create_model("pool-latent", [layer], "f32")
    q, k, _ = generate_qkv(layer, 20)
    sinks = [0.5, 1, 2, 3]
    expected = model.prefill(0, model.open_sequence(), q, k, sinks=sinks)
    plan = model.reserve_block_pool(1).plan_batch([[0]], [20], [20])
    out = np.zeros((20, 4, 64), np.float32)[..., ::2]
    rotary_parts = {"q_rope": q[..., 32:], "k_rope": k[..., 32:]}
    assert plan.run_layer(0, q[..., :32], k[..., :32], out=out, sinks=sinks, **rotary_parts) is out
    assert_close(out, expected)


def test_plan_is_resent_after_server_evicts_it(any_client):
    pool, plan = reserve_pool_of_sevens(any_client)
    for _ in range(100):
        assert_holds_seven(pool.plan_batch([[1]], [1], [1]))
    assert_holds_seven(plan)


def test_copy_slots_copies_tokens(any_client):
    pool, _ = reserve_pool_of_sevens(any_client)
    pool.copy_slots([64], np.array([0]))
    assert_holds_seven(pool.plan_batch([[0]], [1], [1]))
    with raises_status("INVALID_ARGUMENT"):
        pool.copy_slots([64], [128])


def test_bad_block_id_changes_nothing(any_client):
    pool, plan = reserve_pool_of_sevens(any_client)
    zeros = np.zeros((2, 1, 4), np.float32)
    with raises_status("INVALID_ARGUMENT", "is 2"):
        pool.plan_batch([[1], [2]], [1, 1], [1, 1]).run_layer(0, zeros, zeros, zeros)
    assert_holds_seven(plan)


def test_step_larger_than_shared_region_uses_grpc(start_server):
    client = attnd.connect(start_server("--shared_memory_size=1MiB").address)
    assert client.shares_memory
    layer = attnd.Layer(q_heads=8, kv_heads=8, qk_dim=128)
    plan = (
        client.create_model("m", [layer], "f32")
        .reserve_block_pool(4)
        .plan_batch([[3, 1, 0, 2]], [200], [200])
    )
    q, k, v = generate_qkv(layer, 200)
    assert_close(plan.run_layer(0, q, k, v), compute_causal_attention(q, k, v)[0])


def test_pytorch_tensors_of_any_layout_match_reference():
    model = attnd.start_engine("1MiB", "cpu").create_model("m", [LAYER], "f32")
    tables, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([5])
    plan = model.reserve_block_pool(1).plan_batch(tables, lengths, lengths)
    expected, _ = compute_causal_attention(*generate_qkv(LAYER, 5))
    for convert in (
        lambda x: x,
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch._neg_view(-x),
    ):
        for index in range(4):
            tensors = [*map(torch.from_numpy, generate_qkv(LAYER, 5)), torch.zeros(5, 4, 24)]
            tensors[index] = convert(tensors[index])
            q, k, v, out = tensors
            assert plan.run_layer(0, q, k, v, out=out) is out
            assert_close(out.resolve_neg().numpy(), expected)
    out = torch.zeros(5, 4, 24)
    for bad_q, bad_out, message in [
        (q.to(torch.uint16), out, "q's type"),
        (q.double(), out, "q's type"),
        (q[None], out, "q has shape"),
        (q.to("meta"), out, "q is on meta"),
        (q, out[:1].expand(5, 4, 24), "expected a writable array"),
        (q, out.clone().requires_grad_(), "expected a writable array"),
    ]:
        with raises_status("INVALID_ARGUMENT", message):
            plan.run_layer(0, bad_q, k, v, out=bad_out)


def test_plan_copies_its_tables():
    pool, _ = reserve_pool_of_sevens(attnd.start_engine("1MiB", "cpu"))
    tables = np.array([[1]], np.int32)
    plan = pool.plan_batch(tables, [1], [1])
    tables[0, 0] = 0
    assert_holds_seven(plan)


def test_invalid_arguments_are_named():
    pool, plan = reserve_pool_of_sevens(client := attnd.start_engine("1MiB", "cpu"))
    model = client.get_model("pool-of-sevens")
    for call, message in [
        (lambda: pool.plan_batch([0], [1], [1]), r"block_tables has shape \[1\]"),
        (lambda: pool.plan_batch([[0], [0, 1]], [1, 1], [1, 1]), "block_tables is not"),
        (lambda: pool.plan_batch([[0.5]], [1], [1]), "block_tables has type float64"),
        (lambda: pool.plan_batch([[2**32]], [1], [1]), "expected 32-bit integers"),
        (lambda: pool.plan_batch([[0], [1]], [1], [1]), "block_tables has 2 rows; expected 1"),
        (lambda: pool.plan_batch([[0]], [65], [1]), r"context_lengths\[0\] is 65; .* 0 to 64"),
        (lambda: pool.plan_batch([[0]], [-1], [0]), r"context_lengths\[0\] is -1"),
        (lambda: pool.plan_batch([[0]], [1], [2]), r"query_counts\[0\] is 2"),
        (lambda: pool.plan_batch([[0]], [1], [1, 1]), "query_counts has 2 values"),
        (lambda: pool.plan_batch([[0]], [1], [1], group=-1), "group is -1"),
        (lambda: plan.run_layer(1, ONES), "layer is 1; expected one of the plan's group"),
        (lambda: plan.run_layer(0, ONES[:0]), "q has 0 tokens; expected 1"),
        (lambda: plan.run_layer(0, ONES, ONES), "v is missing"),
        (lambda: plan.run_layer(0, ONES, out=ONES[..., :2].copy()), "out has shape"),
        (lambda: plan.run_layer(0, None, ONES, ONES, return_lse=True), "q is missing"),
        (lambda: model.reserve_block_pool(1, 48), "block_tokens is 48"),
        (lambda: model.reserve_block_pool(1, [64, 64]), "block_tokens has 2 values"),
        (lambda: model.reserve_block_pool(1, layer_groups=[0]), "a layer group is 0"),
        (lambda: model.reserve_block_pool(1, layer_groups=[[]]), "expected non-empty lists"),
    ]:
        with raises_status("INVALID_ARGUMENT", message):
            call()
    assert_holds_seven(plan)


def test_pool_is_released_with_its_last_reference():
    model = attnd.start_engine("1MiB", "cpu").create_model("m", [LAYER], "f32")
    max_block_count = model.get_max_block_count()
    with raises_status("RESOURCE_EXHAUSTED"):
        model.reserve_block_pool(max_block_count + 1)
    plan = model.reserve_block_pool(max_block_count).plan_batch([[0]], [1], [1])
    assert model.get_max_block_count() == 0
    del plan
    assert model.get_max_block_count() == max_block_count
    with model.reserve_block_pool(max_block_count) as pool:
        plan = pool.plan_batch([[0]], [1], [1])
    assert model.get_max_block_count() == max_block_count
    with raises_status("NOT_FOUND", f"{LOST_POOL}, because it was released"):
        plan.run_layer(0, *generate_qkv(LAYER, 1))


def test_lease_is_renewed_while_pool_is_idle(start_server):
    server = start_server("--lease=2s")
    _, plan = reserve_pool_of_sevens(client := attnd.connect(server.address))
    time.sleep(0.5)  # Without renewal, the pool would now expire before this sequence.
    client.get_model("pool-of-sevens").open_sequence().detach()
    wait_until(lambda: client.info().sequences == 0)
    assert_holds_seven(plan)


def test_restart_loses_pool_and_new_pool_can_be_reserved(start_server):
    server = start_server()
    _, plan = reserve_pool_of_sevens(client := attnd.connect(server.address))
    model = client.get_model("pool-of-sevens")
    assert " pool " in server.run_attnctl("sequences").stdout
    server.stop()
    start_server(f"--listen={server.address}")
    with raises_status("NOT_FOUND", LOST_POOL):
        plan.run_layer(0, ONES, ONES, ONES)
    assert model.reserve_block_pool(3).block_count == 3
    with raises_status("NOT_FOUND", LOST_POOL):
        plan.run_layer(0, ONES)


def test_interrupted_write_loses_pool_and_interrupted_read_does_not(server, client):
    _, plan = reserve_pool_of_sevens(client)
    with server.suspend(), expect_interrupt():
        plan.run_layer(0, ONES)
    assert_holds_seven(plan)
    with server.suspend(), expect_interrupt():
        plan.run_layer(0, ONES, ONES, ONES)
    with raises_status("NOT_FOUND", f"{LOST_POOL}, because a call that writes to it got no reply"):
        plan.run_layer(0, ONES)
    wait_until(lambda: client.info().used_pages == 0)


def test_cluster_client_refuses_pools(reused_server):
    model = attnd.connect_all(reused_server.address).create_model("pool-cluster", [TINY_LAYER])
    for call in (model.get_max_block_count, lambda: model.reserve_block_pool(1)):
        with raises_status("UNIMPLEMENTED", "a cluster client has no block pools"):
            call()
