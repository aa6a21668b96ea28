"""Validates NumPy arrays and PyTorch tensors, and passes them to the extension through DLPack.

"Array" means either. The `name` parameter of each function is the argument's name in error
messages.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from attnd import _native
from attnd._arguments import get_type_name
from attnd._errors import Error, invalid_argument_error

# A NumPy array or a PyTorch tensor. It is `Any` because PyTorch need not be installed.
Array: TypeAlias = Any

STEP_AXES = ("tokens", "heads", "dim")
BATCH_AXES = ("batch", *STEP_AXES)

# Maps attnd's name for each float type to the name that NumPy and PyTorch use.
_FLOAT_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


@functools.cache
def _get_numpy_dtype(type_name: str) -> np.dtype[Any]:
    """Returns the dtype for "bool" or for a key of `_FLOAT_TYPES`."""
    if type_name != "bf16":
        return np.dtype(_FLOAT_TYPES.get(type_name, type_name))
    # This import takes about a second, so only programs that allocate bf16 arrays run it.
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def check_array(name: str, array: object) -> bool:
    """Returns True for a PyTorch tensor and False for a NumPy array. Raises for anything else."""
    # A program that has not imported PyTorch has no tensors, so the slow import is never needed.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return True
    if isinstance(array, np.ndarray):
        return False
    raise invalid_argument_error(
        f"{name} is a {type(array).__name__}; expected a NumPy array or a PyTorch tensor"
    )


def _export_numpy(array: Array, type_name: str) -> Any:
    # NumPy cannot export ml_dtypes.bfloat16, so the extension reads uint16 as bf16.
    return array.view(np.uint16) if type_name == "bf16" else array


def _export_torch(tensor: Array) -> Any:
    # Tensor.__dlpack__ is about six times slower, and rejects tensors that require gradients.
    return sys.modules["torch.utils.dlpack"].to_dlpack(tensor)


def _export_without_copy(name: str, array: Array, axes: tuple[str, ...]) -> Any:
    """Validates `array`, and returns an object that the extension can import once through DLPack.

    Returns None if the array's layout prevents the client from using its memory directly.
    """
    is_torch = check_array(name, array)
    if array.ndim != len(axes):
        raise invalid_argument_error(
            f"{name} has shape {list(array.shape)}; expected [{', '.join(axes)}]"
        )
    try:
        type_name = get_type_name(array.dtype)
    except Error:
        type_name = ""
    if type_name not in _FLOAT_TYPES and (type_name, name) != ("bool", "mask"):
        expected = "bool, f32, f16 or bf16" if name == "mask" else "f32, f16 or bf16"
        raise invalid_argument_error(f'{name}\'s type is "{array.dtype}"; expected {expected}')
    if not is_torch:
        is_usable = array.strides[-1] == array.itemsize and array.flags.aligned
        return _export_numpy(array, type_name) if is_usable else None
    if not array.is_cpu:
        raise invalid_argument_error(f"{name} is on {array.device}; expected a tensor on the CPU")
    # A view such as `z.conj().imag` stores negated values. The conjugate bit needs no check,
    # because it does not affect real dtypes.
    return _export_torch(array) if array.stride()[-1] == 1 and not array.is_neg() else None


def export_input(name: str, array: Array, axes: tuple[str, ...]) -> Any:
    """Validates an input and exports it. An input with an unsupported layout is copied first."""
    if (exported := _export_without_copy(name, array, axes)) is not None:
        return exported
    if isinstance(array, np.ndarray):
        return _export_numpy(array.copy(order="C"), get_type_name(array.dtype))
    return _export_torch(array.resolve_neg().contiguous())


def export_unchecked(q: Array, k: Array, v: Array, out: Array) -> tuple[Any, Any, Any, Any] | None:
    """Exports four PyTorch tensors, checking only what DLPack cannot express.

    This takes a quarter of the time of a validated export. Returns None for any other arguments.
    """
    torch = sys.modules.get("torch")
    if torch is None or not (type(q) is type(k) is type(v) is type(out) is torch.Tensor):
        return None
    if q.is_neg() or k.is_neg() or v.is_neg() or out.is_neg() or out.requires_grad:
        return None
    to_dlpack = torch.utils.dlpack.to_dlpack
    try:
        return to_dlpack(q), to_dlpack(k), to_dlpack(v), to_dlpack(out)
    except (BufferError, RuntimeError):
        return None


def _get_strides(array: Array) -> tuple[int, ...]:
    """Returns strides in bytes for NumPy, and in values for PyTorch."""
    return tuple(array.strides if isinstance(array, np.ndarray) else array.stride())


def broadcast_to(array: Array, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(array, shape) if isinstance(array, np.ndarray) else array.expand(shape)


def undo_broadcast(array: Array, shape: tuple[int, ...]) -> Array:
    """Slices to size 1 each leading axis that has stride 0 and the size given in `shape`."""
    if 0 not in (strides := _get_strides(array)):
        return array
    slices = (
        slice(1 if stride == 0 and size == broadcast_size else None)
        for size, stride, broadcast_size in zip(array.shape, strides, shape, strict=False)
    )
    return array[tuple(slices)]


def _create_output(template: Array, shape: tuple[int, ...], type_name: str) -> tuple[Array, Any]:
    """Returns an uninitialized array from the same library as `template`, and its DLPack export."""
    if type_name not in _FLOAT_TYPES:
        raise invalid_argument_error(f"out_type is {type_name}; expected f32, f16 or bf16")
    if isinstance(template, np.ndarray):
        array = np.empty(shape, _get_numpy_dtype(type_name))
        return array, _export_numpy(array, type_name)
    torch = sys.modules["torch"]
    dtype = getattr(torch, _FLOAT_TYPES[type_name])
    tensor = torch.empty(*shape, dtype=dtype, device=template.device)
    return tensor, _export_torch(tensor)


def create_empty(allocate: Callable[[int], Array], shape: list[int], dtype: Any) -> Array:
    """Returns an uninitialized array from the library of `dtype`.

    `allocate` takes a byte count, and returns the memory as a NumPy array of bytes.
    """
    type_name = get_type_name(dtype)
    if type_name not in _FLOAT_TYPES and type_name != "bool":
        raise invalid_argument_error(f"dtype is {dtype}; expected f32, f16, bf16 or bool")
    is_torch = type(dtype).__module__ == "torch"
    byte_count = math.prod(shape) * (dtype if is_torch else _get_numpy_dtype(type_name)).itemsize
    if min(shape, default=0) < 0 or byte_count >= 2**63:
        raise invalid_argument_error(
            f"shape is {shape}; expected non-negative sizes, and fewer than 2**63 bytes in total"
        )
    memory = allocate(byte_count)
    if not is_torch:
        return memory.view(_get_numpy_dtype(type_name)).reshape(shape)
    torch = sys.modules["torch"]
    flat = torch.frombuffer(memory, dtype=dtype) if byte_count else torch.empty(0, dtype=dtype)
    return flat.view(shape)


def _check_writable(out: Array) -> None:
    strides = _get_strides(out)
    is_broadcast = (
        0 in strides
        and 0 not in out.shape
        and any(size > 1 and stride == 0 for size, stride in zip(out.shape, strides, strict=True))
    )
    is_read_only = not out.flags.writeable if isinstance(out, np.ndarray) else out.requires_grad
    if is_broadcast or is_read_only:
        raise invalid_argument_error(
            "out is read-only, broadcast or requires grad; expected a writable array"
        )


def _can_merge_batch_axis(out: Array) -> bool:
    """Returns whether one stride covers the first two axes of [batch, tokens, heads, dim]."""
    batch_size, token_count = out.shape[:2]
    batch_stride, token_stride = _get_strides(out)[:2]
    return bool(batch_size <= 1 or token_count <= 1 or batch_stride == token_count * token_stride)


class Output:
    """The arrays that receive the results of a call with the queries `q`.

    The output has shape `[*q.shape[:-1], dim]`, and the log-sum-exp has shape `q.shape[:-1]`.
    `native` describes them to the extension.
    """

    def __init__(self, q: Array, dim: int, out: Array, out_type: Any, return_lse: bool) -> None:
        type_name = get_type_name(q.dtype if out_type is None else out_type)
        shape = (*q.shape[:-1], dim)
        self.native = _native.OutputArrays()
        if out is None:
            out, self.native.out = _create_output(q, shape, type_name)
        else:
            self._export_caller_array(out, shape)
            if out_type is not None and get_type_name(out.dtype) != type_name:
                raise invalid_argument_error(
                    f"out has type {out.dtype}; expected out_type={out_type}"
                )
        self._out = out
        self._lse = None
        if return_lse:
            self._lse, self.native.lse = _create_output(out, shape[:-1], "f32")

    def _export_caller_array(self, out: Array, shape: tuple[int, ...]) -> None:
        """Validates `out`, and stores it in `native`."""
        is_torch = check_array("out", out)
        _check_writable(out)
        # The C++ client checks the shape too, but only after the batch axis has been merged.
        is_batched = len(shape) == len(BATCH_AXES)
        if is_batched and tuple(out.shape) != shape:
            raise invalid_argument_error(f"out has shape {list(out.shape)}; expected {list(shape)}")
        exported = _export_without_copy("out", out, BATCH_AXES if is_batched else STEP_AXES)
        if exported is not None and (not is_batched or _can_merge_batch_axis(out)):
            self.native.out = exported
            return

        # The client writes to a staging buffer, which the extension then copies to `out`.
        _, self.native.out = _create_output(out, tuple(out.shape), get_type_name(out.dtype))
        destination = out if is_batched else out[None]
        if is_torch:
            self.native.destination = _export_torch(destination)
            self.native.is_destination_negated = destination.is_neg()
        else:
            # DLPack counts strides in values, but a NumPy stride can be any number of bytes.
            self.native.destination = destination[..., None].view(np.uint8)

    def get_result(self) -> Array:
        """Returns `out`, or `(out, lse)` if the log-sum-exp was requested."""
        return self._out if self._lse is None else (self._out, self._lse)
