"""The Python client's steps, tensor layouts, errors and sequence lifetimes, on every transport."""

import asyncio
import copy
import os
import pickle
import signal
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
from conftest import raises_status, run_checked, wait_until
from numpy_reference import compute_causal_attention
from sample_data import generate_qkv

import attnd

pytestmark = pytest.mark.usefixtures("every_transport")

LAYER = attnd.Layer(q_heads=6, kv_heads=2, qk_dim=40, v_dim=24, window=50)
MANY_HEADS_LAYER = attnd.Layer(q_heads=64, kv_heads=1, qk_dim=128, v_dim=128, window=3)


def compute_expected_out(q, k, v, layer=LAYER):
    return compute_causal_attention(q, k, v, layer.window)[0]


def compute_expected_lse(q, k, v):
    return compute_causal_attention(q, k, v, LAYER.window)[1]


def assert_close(actual, expected, tolerance=2e-5):
    actual = actual.double().numpy() if torch.is_tensor(actual) else actual.astype(np.float64)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def create_model(client):
    return client.create_model("test", [LAYER], kv_type="f32")


@pytest.fixture
def model(reused_server_client):
    return create_model(reused_server_client)


def test_client_uses_shared_memory_only_if_offered_and_enabled(reused_server, every_transport):
    assert attnd.connect(reused_server.address).shares_memory == (every_transport == "shared")
    assert not attnd.connect(reused_server.address, shared_memory=False).shares_memory


@pytest.mark.parametrize("dtype", [np.float32, torch.float32])
def test_tensors_from_client_empty_work_in_any_layout(reused_server_client, model, dtype):
    client = reused_server_client
    inputs = generate_qkv(LAYER, 9)
    fused = client.empty((9, 16, 40), dtype)
    q, k, v, fused_out = fused[:, :6], fused[:, 6:8], fused[:, 8:10, :24], fused[:, 10:, 16:]
    transposed_out = client.empty((6, 9, 24), dtype).swapaxes(0, 1)
    for out in (fused_out, transposed_out, q[..., :24]):  # The last output overwrites Q.
        for view, values in zip((q, k, v), inputs, strict=True):
            np.asarray(view)[...] = values
        _, lse = model.prefill(0, model.open_sequence(), q, k, v, out=out, return_lse=True)
        assert_close(out, compute_expected_out(*inputs))
        assert_close(lse, compute_expected_lse(*inputs))
    reversed_k = np.asarray(k)[::-1]
    result = model.prefill(0, model.open_sequence(), inputs[0], reversed_k, v)
    assert_close(result, compute_expected_out(inputs[0], inputs[1][::-1], inputs[2]))
    assert client.empty((0, 3), dtype).shape == (0, 3)
    with raises_status("INVALID_ARGUMENT", "shape is"):
        client.empty((-1, -1), dtype)


def test_asynchronous_steps_run_in_order_within_each_sequence(model):
    inputs = [generate_qkv(LAYER, 30, seed) for seed in range(3)]
    sequences = [model.open_sequence() for _ in inputs]
    steps_by_sequence = [
        [model.decode(0, sequence, *(x[[token]] for x in qkv), wait=False) for token in range(30)]
        for sequence, qkv in zip(sequences, inputs, strict=True)
    ]
    assert sequences[0].fork().length() == 30
    del sequences

    async def concatenate_outputs(steps):
        return np.concatenate([await step for step in steps])

    for steps, qkv in zip(steps_by_sequence, inputs, strict=True):
        assert_close(asyncio.run(concatenate_outputs(steps)), compute_expected_out(*qkv))


def test_failed_asynchronous_step_aborts_later_steps_of_its_sequence(server, client):
    model = create_model(client)
    q, k, v = generate_qkv(LAYER, 2)
    sequence, other_sequence = model.open_sequence(), model.open_sequence()
    with server.suspend():
        invalid_step = model.prefill(0, sequence, q, k, v * np.inf, wait=False)
        later_step = model.prefill(0, sequence, q, k, v, wait=False)
        unrelated_step = model.prefill(0, other_sequence, q, k, v, wait=False)
        assert (later_step.done(), unrelated_step.done()) == (False, False)
    with raises_status("INVALID_ARGUMENT", "inf"):
        invalid_step.result()
    with raises_status("ABORTED", "inf"):
        later_step.result()
    assert_close(unrelated_step.result(), compute_expected_out(q, k, v))

    # Nothing reads this step's result, so the next step reports its failure.
    model.append(0, sequence, k, v * np.inf, wait=False)
    with raises_status("ABORTED", "inf"):
        model.prefill(0, sequence, q, k, v)
    assert_close(model.prefill(0, sequence, q, k, v), compute_expected_out(q, k, v))


def test_prefill_fork_decode_append_and_query_match_reference(model):
    q, k, v = generate_qkv(LAYER, 104)
    parent = model.open_sequence()
    out = model.prefill(0, parent, q[:100], k[:100], v[:100])
    assert_close(out, compute_expected_out(q, k, v)[:100])
    fork = copy.deepcopy(parent)
    out, lse = model.decode(
        0, [parent, fork], q[100:], k[100:], v[100:], counts=[3, 1], return_lse=True
    )
    fork_rows = [*range(100), 103]
    inputs_by_sequence = [(q[100:103], k[:103], v[:103]), (q[103:], k[fork_rows], v[fork_rows])]
    assert_close(out, np.concatenate([compute_expected_out(*qkv) for qkv in inputs_by_sequence]))
    assert_close(lse, np.concatenate([compute_expected_lse(*qkv) for qkv in inputs_by_sequence]))
    assert (parent.length(0), fork.length(0)) == (103, 101)

    parent.truncate(90)
    model.append(0, parent, k[90:], v[90:])
    assert_close(model.query(0, [parent], q[-2:]), compute_expected_out(q[-2:], k, v))


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (np.float32, 2e-5),
        (np.float16, 1e-3),
        (ml_dtypes.bfloat16, 6e-3),
        (torch.float32, 2e-5),
        (torch.float16, 1e-3),
        (torch.bfloat16, 6e-3),
    ],
)
def test_output_has_array_class_and_dtype_of_q(model, dtype, tolerance):
    inputs = generate_qkv(LAYER, 70)
    is_torch = isinstance(dtype, torch.dtype)
    converted = [torch.from_numpy(x).to(dtype) if is_torch else x.astype(dtype) for x in inputs]
    out = model.prefill(0, model.open_sequence(), *converted)
    assert (type(out), out.dtype) == (type(converted[0]), converted[0].dtype)
    assert_close(out, compute_expected_out(*inputs), tolerance)
    f32_out = model.prefill(0, model.open_sequence(), *converted, out_type="f32")
    assert f32_out.dtype == (torch.float32 if is_torch else np.float32)


# Each function returns the same values in a different memory layout.
LAYOUTS = {
    "column_major": np.asfortranarray,
    "negative_stride": lambda x: np.ascontiguousarray(x[::-1])[::-1],
    "head_major": lambda x: np.ascontiguousarray(x.swapaxes(0, 1)).swapaxes(0, 1),
    "strided_dim": lambda x: np.repeat(x, 2, axis=2)[:, :, ::2],
    "unaligned": lambda x: np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(
        x.shape
    ),
    "torch_head_major": lambda x: torch.from_numpy(x).transpose(0, 1).contiguous().transpose(0, 1),
    "torch_strided_dim": lambda x: torch.from_numpy(x).transpose(1, 2).contiguous().transpose(1, 2),
}


@pytest.mark.parametrize("apply_layout", LAYOUTS.values(), ids=LAYOUTS)
def test_inputs_and_out_accept_any_layout(model, apply_layout):
    inputs = generate_qkv(LAYER, 9)
    out = apply_layout(np.zeros((9, 6, 24), np.float32))
    assert model.prefill(0, model.open_sequence(), *map(apply_layout, inputs), out=out) is out
    assert_close(out, compute_expected_out(*inputs))


def test_strided_out_is_written_once_without_calling_result(model):
    inputs = generate_qkv(LAYER, 9)
    out = np.zeros((9, 6, 48), np.float32)[..., ::2]
    sequence = model.open_sequence()
    pending = model.prefill(0, sequence, *inputs, out=out, wait=False)
    assert sequence.length() == 9
    assert_close(out, compute_expected_out(*inputs))
    out[...] = 0
    assert not pending.result().any()


def test_negated_views_are_read_and_written(reused_server_client, model):
    def negate_storage(values):
        view = torch._neg_view(-torch.from_numpy(values))
        assert view.is_neg()
        return view

    inputs = generate_qkv(LAYER, 9)
    views = [negate_storage(x) for x in inputs]
    out = negate_storage(np.zeros((9, 6, 24), np.float32))
    model.prefill(0, model.open_sequence(), *views, out=out)
    assert_close(out.resolve_neg(), compute_expected_out(*inputs))
    out = torch.zeros(1, 9, 6, 24, dtype=torch.complex64).conj().imag
    reused_server_client.attention(*(view[None] for view in views), causal=True, out=out)
    assert_close(out[0].resolve_neg(), compute_expected_out(*inputs))


def test_tokens_appended_after_rejected_step_stay_out_of_prefix_cache(client):
    model = client.create_model("named", [LAYER], "f32", fingerprint="weights")
    token_ids = range(client.info().page_tokens + 1)
    _, k, v = generate_qkv(LAYER, len(token_ids))
    sequence = model.open_sequence(token_ids)
    with raises_status("INVALID_ARGUMENT", "float64"):
        model.append(0, sequence, k.astype(float), v)
    model.append(0, sequence, k, v + 1)
    assert model.match_prefix(token_ids) == 0


def test_invalid_arguments_are_named_and_leave_sequence_unchanged(model):
    q, k, v = generate_qkv(LAYER, 2)
    sequence = model.open_sequence()
    valid_arguments = (0, sequence, q, k, v)
    for pattern, arguments, options in [
        (r"q has shape \[2, 6, 39\]; expected \[2, 6, 40\]", (0, sequence, q[..., 1:], k, v), {}),
        (r"k has shape \[2, 40\]", (0, sequence, q, k[0], v), {}),
        ("v is missing", (0, sequence, q, k, None), {}),
        ("q is a list", (0, sequence, q.tolist(), k, v), {}),
        ('k\'s type is "float64"', (0, sequence, q, k.astype(float), v), {}),
        ('">f4"', (0, sequence, q.astype(">f4"), k, v), {}),
        ("v is on meta", (0, sequence, q, k, torch.empty(v.shape, device="meta")), {}),
        ("v holds a value of magnitude inf", (0, sequence, q, k, v * np.inf), {}),
        ("layer is -1", (-1, sequence, q, k, v), {}),
        ("expected a Sequence", (0, [sequence.handle], q, k, v), {}),
        ("number of entries is 0", (0, [], q, k, v), {}),
        (r"expected \[3, 6, 40\]", valid_arguments, {"counts": [3]}),
        ("out has shape", valid_arguments, {"out": np.empty((1, 6, 24), np.float32)}),
        ("read-only", valid_arguments, {"out": np.broadcast_to(np.float32(0), (2, 6, 24))}),
        ("int8", valid_arguments, {"out_type": "int8"}),
    ]:
        with raises_status("INVALID_ARGUMENT", pattern):
            model.prefill(*arguments, **options)
    assert_close(model.prefill(*valid_arguments), compute_expected_out(q, k, v))


def test_error_keeps_its_faults_when_pickled(model):
    live, released = model.open_sequence(), model.open_sequence()
    released.release()
    with raises_status("NOT_FOUND") as caught:
        model.decode(0, [live, released], *generate_qkv(LAYER, 2))
    assert pickle.loads(pickle.dumps(caught.value)).faults == [(1, "UNKNOWN_HANDLE", 0, 0)]


@pytest.fixture(scope="module")
def oversized_qkv():
    """A prompt whose Q exceeds the 256 MiB request limit. It is slow to generate."""
    return generate_qkv(MANY_HEADS_LAYER, 8300)


def test_oversized_prefill_is_chunked_and_rolled_back_on_failure(client, oversized_qkv):
    model = client.create_model("long", [MANY_HEADS_LAYER], kv_type="f32")
    q, k, v = oversized_qkv
    assert q.nbytes > 256 << 20
    sequence = model.open_sequence()
    invalid_v = v.copy()
    invalid_v[1000] = np.nan
    with raises_status("INVALID_ARGUMENT"):
        model.prefill(0, sequence, q, k, invalid_v)
    assert (sequence.length(0), client.info().used_pages) == (0, 0)
    out = model.prefill(0, sequence, q, k, v)
    for end in range(100, 8301, 820):
        q_rows, kv_rows = slice(end - 70, end), slice(end - 72, end)
        expected = compute_expected_out(q[q_rows], k[kv_rows], v[kv_rows], MANY_HEADS_LAYER)
        assert_close(out[q_rows], expected)


def test_dropping_last_reference_releases_sequence(client):
    sequence = create_model(client).open_sequence()
    sequence.reserve(100)
    assert client.info().used_pages > 0
    del sequence
    # The release is asynchronous, but a client sends its queued releases before its next call.
    assert (client.info().sequences, client.info().used_pages) == (0, 0)


@pytest.mark.parametrize("imports", ["grpc, torch, attnd", "attnd, torch, grpc"])
def test_process_with_grpcio_and_pytorch_adopts_handle(
    reused_server, model, imports, every_transport
):
    if every_transport != "tcp" and "ATTND_LONG_TESTS" not in os.environ:
        pytest.skip("only `./run test --long` runs this test on transports other than TCP")
    sequence = model.open_sequence()
    k, v = np.zeros((2, 2, 40), np.float32), np.full((2, 2, 24), 7, np.float32)
    model.append(0, sequence, k, v)
    program = f"""
import {imports}
channel = grpc.insecure_channel("{reused_server.address}", [("grpc.enable_http_proxy", 0)])
model = attnd.connect("{reused_server.address}").get_model("test")
assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\\x08\\x01"
sequence = model.adopt("{sequence.detach()}")
print(sequence.length(0), model.query(0, sequence, torch.zeros(1, 6, 40)).mean().item())
"""
    assert run_checked(sys.executable, "-c", program, timeout=120) == "2 7.0\n"
    with raises_status("NOT_FOUND"):
        model.adopt(sequence.handle)


def test_forked_child_gets_error_and_does_not_release_parent_sequences(reused_server):
    program = f"""
import os, attnd
model = attnd.connect("{reused_server.address}").create_model("forked", [attnd.Layer(1, 1, 1)])
sequence = model.open_sequence()
if os.fork() == 0:
    try:
        sequence.fork()
    except attnd.Error as error:
        print(error.code, flush=True)
else:
    print(os.wait()[1], sequence.min_truncate)
"""
    assert run_checked(sys.executable, "-c", program, timeout=60) == "FAILED_PRECONDITION\n0 0\n"


def test_interpreter_exits_cleanly_during_call_from_daemon_thread(reused_server):
    program = f"""
import threading, time, attnd
client = attnd.connect("{reused_server.address}")
threading.Thread(target=lambda: list(iter(client.info, None)), daemon=True).start()
time.sleep(0.1)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_step_that_times_out_is_rolled_back(server):
    model = create_model(attnd.connect(server.address, timeout=1))
    q, k, v = generate_qkv(LAYER, 3)
    sequence = model.open_sequence()
    with server.suspend(), raises_status("DEADLINE_EXCEEDED"):
        model.prefill(0, sequence, q, k, v + 1000)
    assert_close(model.prefill(0, sequence, q, k, v), compute_expected_out(q, k, v))


def test_waiting_step_releases_gil(server):
    model = create_model(attnd.connect(server.address, timeout=20))
    sequence, inputs = model.open_sequence(), generate_qkv(LAYER, 1)
    with server.suspend():
        # Only a Python thread can resume the server, so a step that held the GIL would time out.
        threading.Timer(0.1, server.process.send_signal, [signal.SIGCONT]).start()
        assert model.prefill(0, sequence, *inputs).shape == (1, 6, 24)


def test_stopped_server_is_unavailable_and_restarted_server_rejects_old_handle(
    start_server, tmp_path
):
    address = f"unix:{tmp_path}/s"
    with raises_status("UNAVAILABLE", "cannot reach attnd"):
        attnd.connect(address)
    first_server = start_server(f"--listen={address}")
    client = attnd.connect(address)
    sequence = client.create_model("test", [LAYER]).open_sequence()
    first_server.stop()
    with raises_status("UNAVAILABLE"):
        sequence.fork()
    start_server(f"--listen={address}")

    def get_fork_status():
        with pytest.raises(attnd.Error) as caught:
            sequence.fork()
        return caught.value.code

    wait_until(lambda: get_fork_status() == "NOT_FOUND")
    assert client.create_model("test", [LAYER]).open_sequence().length(0) == 0
