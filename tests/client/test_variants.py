"""Attention variants (masks, biases, latent attention, trees), compared with PyTorch."""

import grpc
import numpy as np
import pytest
import torch
from raw_grpc import catch_rpc_error
from torch.nn.functional import scaled_dot_product_attention

import attnd

pytestmark = pytest.mark.usefixtures("every_transport")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def client(reused_server_client):
    return reused_server_client


def compute_sdpa(q, k, v, mask=None, **options):
    """Runs PyTorch's attention in f64 on tensors of shape [..., tokens, heads, dim]."""
    q, k, v = (x.double().transpose(-3, -2) for x in (q, k, v))
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    out = scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)
    return out.transpose(-3, -2).float()


def assert_close(actual, expected):
    torch.testing.assert_close(torch.as_tensor(actual), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "mask_shape", [(50,), (30, 50), (4, 1, 50), (2, 1, 30, 50), (2, 4, 30, 50), (30, 1)]
)
@pytest.mark.parametrize("is_additive", [False, True])
def test_stateless_masks_broadcast_as_in_pytorch(client, mask_shape, is_additive):
    q = torch.randn(2, 4, 30, 24).transpose(1, 2)
    k, v = torch.randn(1, 50, 2, 48)[..., ::2].expand(2, -1, -1, -1), torch.randn(2, 50, 2, 8)
    mask = torch.randn(mask_shape) if is_additive else torch.rand(mask_shape) < 0.7
    expected = compute_sdpa(q, k, v, mask.expand(2, 4, 30, 50))
    assert_close(client.attention(q, k, v, mask=mask), expected)
    assert_close(client.attention(q.numpy(), k.numpy(), v.numpy(), mask=mask.numpy()), expected)


def test_stateless_call_applies_every_option(client):
    q, k, v = torch.randn(2, 5, 2, 16), torch.randn(2, 9, 2, 16), torch.randn(2, 9, 2, 16)
    out = torch.empty(2, 2, 5, 16).transpose(1, 2)
    options = {"window": (2, 1), "scale": 0.5, "alibi_slopes": [0.5, 0.25], "q_lengths": [5, 3]}
    result, lse = client.attention(
        q, k, v, kv_lengths=torch.tensor([9, 6]), out=out, return_lse=True, **options
    )
    assert result is out
    for row, (q_len, kv_len) in enumerate([(5, 9), (3, 6)]):
        distance = torch.arange(kv_len - q_len, kv_len)[:, None] - torch.arange(kv_len)
        bias = -torch.tensor([0.5, 0.25])[:, None, None] * distance.abs()
        bias[:, (distance > 2) | (distance < -1)] = -torch.inf
        expected = compute_sdpa(q[row, :q_len], k[row, :kv_len], v[row, :kv_len], bias, scale=0.5)
        assert_close(out[row, :q_len], expected)
    assert (out[1, 3:] == 0).all()
    assert (lse[1, 3:] == -torch.inf).all()
    assert_close(client.attention(k, k, v, causal=True), compute_sdpa(k, k, v, is_causal=True))
    # The softcap makes all 9 scores about 0, and the sink weighs as much as the 9 keys together.
    capped = client.attention(q, k, v, softcap=1e-6, sinks=[np.log(9)] * 2, out_type="f16")
    torch.testing.assert_close(capped, (v.mean(1, keepdim=True) / 2).expand(-1, 5, -1, -1).half())
    assert client.attention(q[:0], k[:0], v[:0]).shape == (0, 5, 2, 16)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"q": torch.zeros(3, 2, 8)}, r"expected \[batch, tokens, heads, dim\]"),
        ({"k": torch.zeros(3, 4, 2, 8)}, "k's batch is 3"),
        ({"k": torch.zeros(1, 4, 2, 8).expand(3, -1, -1, -1)}, "k's batch is 3"),
        ({"v": torch.zeros(2, 5, 2, 8)}, "a row of v has shape"),
        ({"v": None}, "v is a NoneType"),
        ({"k": torch.full((2, 4, 2, 8), torch.nan)}, "row 0 of k holds NaN"),
        ({"k": torch.zeros(2, 4, 2, 8, dtype=torch.int8)}, 'k.s type is "torch.int8"'),
        ({"mask": torch.zeros(3, 5)}, "broadcasts to"),
        ({"mask": torch.zeros(4, dtype=torch.long)}, "expected bool, f32"),
        ({"mask": torch.full((4,), torch.nan)}, "mask holds NaN"),
        ({"window": (-2, 0)}, "window_left is -2"),
        ({"window": 3}, "expected a list of integers"),
        ({"kv_lengths": [4, 5]}, r"kv_lengths\[1\] is 5"),
        ({"q_lengths": [1]}, "one for each of 2 rows"),
        ({"out_type": "int8"}, "out_type is int8"),
        ({"sinks": [1]}, "sinks has 1 values"),
    ],
)
def test_invalid_stateless_call_reports_cause(client, overrides, pattern):
    valid_arguments = {
        "q": torch.zeros(2, 3, 2, 8),
        "k": torch.zeros(2, 4, 2, 8),
        "v": torch.ones(2, 4, 2, 8),
    }
    with pytest.raises(attnd.Error, match=f"INVALID_ARGUMENT.*{pattern}"):
        client.attention(**valid_arguments | overrides)
    assert (client.attention(**valid_arguments) == 1).all()


def test_unary_attention_rpc_validates_shapes_and_updates_metrics(server, channel, stubs):
    pb, stub = stubs.messages, stubs.services.AttentionServiceStub(channel)

    def make_tensor(shape, values=()):
        return pb.Tensor(type=pb.DATA_TYPE_F32, shape=shape, data=np.array(values, "<f4").tobytes())

    valid_fields = {
        "q": make_tensor([1, 1, 1, 1], [0]),
        "k": make_tensor([1, 2, 1, 1], [0, 0]),
        "v": make_tensor([1, 2, 1, 1], [3, 5]),
    }
    for overrides in [
        {"q": None},
        {"q": make_tensor([2**31, 2**31, 2**31, 0])},
        {"q": make_tensor([2**17, 0, 2**31, 1])},
        {"k": make_tensor([1, 2, 0, 1])},
        {"v": make_tensor([1, 2, 1, 0])},
        {"mask": make_tensor([1, 1, 2**31, 0])},
        {"mask": pb.Tensor(type=pb.DATA_TYPE_INT4, shape=[1, 1, 1, 2])},
        {"q": pb.Tensor(type=pb.DATA_TYPE_BOOL, shape=[1, 1, 1, 1], data=b"1")},
        {"out_type": pb.DATA_TYPE_BOOL},
    ]:
        error = catch_rpc_error(stub.Attention, pb.AttentionRequest(**valid_fields | overrides))
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, overrides
    out = stub.Attention(pb.AttentionRequest(**valid_fields)).out
    assert (list(out.shape), np.frombuffer(out.data, "<f4").tolist()) == ([1, 1, 1, 1], [4])
    series = 'attnd_tokens_total{attention="full",backend="cpu",phase="stateless"}'
    assert server.get_metrics()[series] == 1


def test_latent_attention_accepts_separate_rope_tensors(client):
    layer = attnd.Layer(16, 1, 576, 512, scale=0.1, v_from_k=True)
    model = client.create_model("latent", [layer], "f32")
    # 200 tokens take more than one request chunk.
    q, k = torch.randn(200, 16, 576), torch.randn(200, 1, 576)
    out = model.prefill(0, model.open_sequence(), q.split(512, 2), k.split(512, 2))
    assert_close(out, compute_sdpa(q, k, k[..., :512], is_causal=True, scale=0.1))
    with pytest.raises(attnd.Error, match="v_from_k"):
        model.prefill(0, model.open_sequence(), q, k, k[..., :512])


def test_one_step_mixes_tree_and_span_entries(client):
    model = client.create_model("masks", [attnd.Layer(2, 1, 16)], "f32")
    tree_sequence, span_sequence = model.open_sequence(), model.open_sequence()
    batch = [tree_sequence, span_sequence]
    q, k, v = torch.randn(8, 2, 16), torch.randn(8, 1, 16), torch.randn(8, 1, 16)
    options = {"counts": [4, 3], "parents": [[-1, 0, 0, 2], None], "spans": [None, [(0, 2)]]}
    out = model.decode(0, batch, q[:7], k[:7], v[:7], **options)
    tree_mask = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]])
    span_mask = torch.tensor([[1, 1, 0], [1, 1, 0], [1, 1, 1]])
    mask = torch.block_diag(tree_mask, span_mask).bool()
    assert_close(out, compute_sdpa(q[:7], k[:7], v[:7], mask))
    with pytest.raises(attnd.Error) as caught:
        tree_sequence.fork()
    assert caught.value.faults[0].reason == "TREE_PENDING"
    tree_sequence.keep_path(torch.tensor([0, 2]))
    out = model.decode(0, tree_sequence, q[7:], k[7:], v[7:])
    assert_close(out, compute_sdpa(q[7:], k[[0, 2, 7]], v[[0, 2, 7]]))
    with pytest.raises(attnd.Error, match="for each of 2 sequences"):
        model.decode(0, batch, q[:2], k[:2], v[:2], parents=[[-1]])
    with pytest.raises(TypeError, match="parent"):
        model.decode(0, tree_sequence, q[:1], k[:1], v[:1], parent=[-1])


def test_outputs_of_two_shards_merge_to_output_of_whole_context(client):
    layer = attnd.Layer(2, 1, 16, chunk=40, alibi_slopes=[0.1, 0.01], sinks=[1, 2])
    model = client.create_model("shards", [layer], "f32")
    q, k, v = torch.randn(70, 2, 16), torch.randn(70, 1, 16), torch.randn(70, 1, 16)
    expected = model.prefill(0, model.open_sequence(), q, k, v)
    shard_results = []
    for start, end in [(0, 50), (50, 70)]:
        shard = model.open_sequence()
        model.append(0, shard, k[start:end], v[start:end])
        options = {"key_offset": start, "omit_sink": start > 0, "return_lse": True}
        shard_results.append(model.query(0, shard, q, query_positions=range(70), **options))
    outs, lses = map(torch.stack, zip(*shard_results, strict=True))
    assert_close((outs * lses.softmax(0)[..., None]).sum(0), expected)


def test_batch_invariant_output_is_independent_of_threads_and_step_sizes(start_server):
    q, k, v = (torch.randn(1500, head_count, 128).bfloat16() for head_count in (8, 2, 2))
    outs = []
    for thread_count, step_sizes in [(1, [1500]), (3, [1497, 1, 2])]:
        server = start_server("--batch_invariant", f"--threads={thread_count}")
        model = attnd.connect(server.address).create_model("m", [attnd.Layer(8, 2, 128)])
        sequence = model.open_sequence()
        steps = zip(*(x.split(step_sizes) for x in (q, k, v)), strict=True)
        outs.append(torch.cat([model.prefill(0, sequence, *qkv, out_type="f32") for qkv in steps]))
    assert torch.equal(*outs)
