"""The embedded engine: its options, tensor layouts, interrupts, fork() and interpreter exit."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from conftest import expect_interrupt, raises_status, run_checked, wait_until
from numpy_reference import compute_causal_attention, compute_relative_error
from sample_data import ONES, create_sequence_of_sevens, generate_qkv

import attnd

LAYER = attnd.Layer(q_heads=2, kv_heads=2, qk_dim=32)


@pytest.fixture(scope="module")
def engine():
    return attnd.start_engine("64MiB", "cpu", threads=2)


def assert_close(actual, expected):
    assert compute_relative_error(actual, expected) < 2e-5


def test_options_reach_engine():
    info = attnd.start_engine("2MiB", "cpu", 3, page_tokens=32).info()
    assert (info.cache_bytes, info.backend, info.threads) == (2 << 20, "cpu", 3)
    assert info.page_tokens == 32
    assert attnd.start_engine(1 << 20, "reference").info().backend == "reference"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_size": "large"}, 'cache_size is "large"; expected a size'),
        ({"cache_size": 100}, "cache_size is 100 bytes"),
        ({"cache_size": "1000TiB"}, "this process may use only"),
        ({"backend": "tpu"}, 'backend is "tpu"'),
        ({"threads": -1}, "threads is -1"),
        ({"page_tokens": 48}, "page_tokens is 48"),
    ],
)
def test_invalid_option_is_named(options, message):
    with raises_status("INVALID_ARGUMENT", message):
        attnd.start_engine(**{"backend": "cpu"} | options)


def test_engine_lives_until_its_last_object_is_dropped():
    def list_thread_ids():
        return set(os.listdir("/proc/self/task"))

    initial_thread_ids = list_thread_ids()
    model, sequence = create_sequence_of_sevens(attnd.start_engine("1MiB", "cpu", 2))
    assert list_thread_ids() - initial_thread_ids
    np.testing.assert_allclose(model.query(0, sequence, ONES, wait=False).result(), 7, rtol=1e-6)
    del model, sequence
    wait_until(lambda: list_thread_ids() <= initial_thread_ids)


@pytest.mark.parametrize("token_count", [40, 300])
@pytest.mark.parametrize("input_index", range(3))
def test_output_may_overlap_an_input(engine, token_count, input_index):
    model = engine.create_model("layouts", [LAYER], "f32")
    qkv = generate_qkv(LAYER, token_count)
    expected, _ = compute_causal_attention(*qkv)
    for run in (
        lambda q, k, v, out: model.prefill(0, model.open_sequence(), q, k, v, out=out),
        lambda q, k, v, out: engine.attention(
            *(x[None] for x in (q, k, v)), causal=True, out=out[None]
        ),
    ):
        # Each token's output overwrites the input of the token that is half a step later.
        shift = token_count // 2
        memory = np.concatenate([qkv[input_index], qkv[0][:shift]])
        inputs = [memory[:token_count] if i == input_index else x for i, x in enumerate(qkv)]
        run(*inputs, out=memory[shift:])
        assert_close(memory[shift:], expected)


def test_negative_strides_match_reference(engine):
    model = engine.create_model("layouts", [LAYER], "f32")
    q, k, v = (x[::-1, ::-1] for x in generate_qkv(LAYER, 70))
    expected, _ = compute_causal_attention(q, k, v)
    out = np.zeros(q.shape, np.float32)[::-1]
    assert_close(model.prefill(0, model.open_sequence(), q, k, v, out=out), expected)
    batch = [np.stack([x, 0 * x])[::-1] for x in (q, k, v)]
    assert_close(engine.attention(*batch, causal=True)[1], expected)


def test_oversized_and_non_finite_inputs_are_rejected(engine):
    q = np.ones((1, 1, 1, 128), np.float32)
    k = np.broadcast_to(q, (1, 1 << 19, 1, 128))
    with raises_status("INVALID_ARGUMENT", "expected at most 268435456"):
        engine.attention(q, k, k)
    model, sequence = create_sequence_of_sevens(engine)
    with raises_status("INVALID_ARGUMENT"):
        model.append(0, sequence, ONES, np.inf * ONES)
    assert sequence.length() == 1


def make_long_prefill(engine):
    """Returns a model, and the Q, K and V of a step that takes seconds."""
    model = engine.create_model("long", [attnd.Layer(16, 1, 8)], "f32")
    k = np.ones((60_000, 1, 8), np.float32)
    return model, (np.broadcast_to(k, (len(k), 16, 8)), k, k)


def test_interrupted_step_is_rolled_back_and_stops_using_its_tensors(engine):
    model, qkv = make_long_prefill(engine)
    sequence, out = model.open_sequence(), np.zeros(qkv[0].shape, np.float32)
    with expect_interrupt():
        model.prefill(0, sequence, *qkv, out=out)
    out_at_return = out.copy()
    time.sleep(0.1)
    np.testing.assert_array_equal(out, out_at_return)
    assert not out[-1].any()
    assert sequence.length() == 0


def test_signal_handler_can_call_engine_during_step(engine):
    model, qkv = make_long_prefill(engine)

    def raise_backend_name(*_):
        raise InterruptedError(engine.info().backend)

    previous_handler = signal.signal(signal.SIGUSR1, raise_backend_name)
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR1])
    try:
        timer.start()
        with pytest.raises(InterruptedError, match="cpu"):
            model.prefill(0, model.open_sequence(), *qkv)
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, previous_handler)


PROGRAM_PREFIX = """
import os, sys, threading, time, attnd, numpy as np
x = np.ones((100, 1, 4), np.float32)
def create_model():
    return attnd.start_engine("16MiB", "cpu", 2).create_model("m", [attnd.Layer(1, 1, 4)])
def run_step(model):
    return round(float(model.prefill(0, model.open_sequence(), x, x, 7 * x).mean()))
model = create_model()
threading.Thread(target=lambda: list(iter(lambda: run_step(model), None)), daemon=True).start()
time.sleep(0.05)
"""


def test_forked_child_gets_error_and_can_start_its_own_engine():
    program = f"""{PROGRAM_PREFIX}
if os.fork() == 0:
    try:
        run_step(model)
    except attnd.Error as error:
        print(error.code, run_step(create_model()))
    sys.exit()
print(os.wait()[1], run_step(model))
"""
    assert run_checked(sys.executable, "-c", program, timeout=60) == "FAILED_PRECONDITION 7\n0 7\n"


def test_interpreter_exits_cleanly_during_steps():
    program = f"""{PROGRAM_PREFIX}
long_input = np.ones((200_000, 1, 4), np.float32)
pending = model.prefill(0, model.open_sequence(), long_input, long_input, long_input, wait=False)
"""
    assert run_checked(sys.executable, "-c", program, timeout=60) == ""
