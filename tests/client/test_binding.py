"""The extension module attnd._native: its type stub, its structs and its DLPack conversion.

After changing a binding, rebuild the package and regenerate the stub:

    build/venv/bin/python -m nanobind.stubgen -m attnd._native \\
        -p client/python/stub_patterns.txt -o client/python/attnd/_native.pyi
    build/venv/bin/ruff format client/python && build/venv/bin/ruff check --fix client/python
"""

import ast
import dataclasses
import gc
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
from conftest import ROOT, run_checked

import attnd


def parse_statements(stub_path):
    """Returns a stub's top-level statements, without their comments, formatting and order."""
    return sorted(map(ast.unparse, ast.parse(stub_path.read_text()).body))


def test_committed_stub_equals_stubgen_output(tmp_path):
    generated = tmp_path / "_native.pyi"
    run_checked(sys.executable, "-m", "nanobind.stubgen", "-m", "attnd._native", "-o", generated)
    committed = ROOT / "client" / "python" / "attnd" / "_native.pyi"
    assert parse_statements(committed) == parse_statements(generated)


@pytest.mark.parametrize("dataclass", [attnd.Layer, attnd.ServerInfo])
def test_bound_struct_has_same_fields_as_public_dataclass(dataclass):
    struct = getattr(attnd._native, dataclass.__name__)
    bound_names = {name for name, value in vars(struct).items() if isinstance(value, property)}
    assert bound_names == {field.name for field in dataclasses.fields(dataclass)}


def test_import_does_not_load_slow_dependencies():
    program = "import sys, attnd; print(sorted({'ml_dtypes', 'torch'} & sys.modules.keys()))"
    assert run_checked(sys.executable, "-c", program) == "[]\n"


def make_unaligned_stride_array(shape, dtype):
    """Returns a field of a packed record array, whose strides are not multiples of its itemsize."""
    return np.zeros(shape, [("value", dtype), ("padding", np.uint8)])["value"]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_attention_accepts_read_only_inputs_and_any_output_layout(reused_server_client, dtype):
    attention = reused_server_client.attention
    q = np.random.default_rng(0).standard_normal((3, 2, 2, 8)).astype(dtype)
    expected = attention(q, q, q)
    q.flags.writeable = False
    unaligned = make_unaligned_stride_array(q.shape, dtype)
    unaligned[...] = q
    for out in [
        make_unaligned_stride_array(q.shape, dtype),
        np.zeros((3, 5, 2, 8), dtype)[:, :2],  # One stride cannot cover the first two axes.
        np.zeros((3, 2, 2, 9), dtype)[..., :8],
    ]:
        assert attention(q, unaligned, q, out=out) is out
        np.testing.assert_array_equal(out, expected)
    # With one query in each row, the batch stride becomes the token stride.
    out = np.zeros((3, 5, 2, 8), dtype)[:, :1]
    np.testing.assert_array_equal(attention(q[:, :1], q, q, out=out), attention(q[:, :1], q, q))


def test_pending_step_owns_its_inputs_until_it_is_dropped(server, client):
    model = client.create_model("test", [attnd.Layer(1, 1, 8)], "f32")
    sequence = model.open_sequence()
    values = np.ones((2, 1, 8), np.float32)
    values_reference = weakref.ref(values)
    with server.suspend():
        pending = model.prefill(0, sequence, values, values, values, wait=False)
        del values
        gc.collect()
        assert values_reference() is not None
    np.testing.assert_allclose(pending.result(), 1, rtol=1e-6)
    del pending
    assert values_reference() is None
