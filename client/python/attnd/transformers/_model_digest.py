"""Identifies the model state that K and V depend on, apart from the input tokens.

No inspection of a Python model is complete: an ordinary attribute or a global variable can change
its output. That is why the prefix cache requires the caller's `share_prefixes=True`. This module
covers what PEFT's calls change, and what distinguishes the models of different frontends.
"""

from __future__ import annotations

import concurrent.futures
import hashlib
import sys
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from attnd.transformers._forward_wrapper import get_patched_forward

# The attributes with which PEFT's layers select and scale their adapters.
_ADAPTER_ATTRIBUTES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
# Hooks from these packages only record or move tensors, so they do not change K and V.
_TRUSTED_HOOK_PACKAGES = ("transformers.", "accelerate.")


def _view_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _hash_tensor(tensor: torch.Tensor) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    digest.update(_view_bytes(tensor).numpy().data)
    return digest.digest()


def hash_tensors(tensors: Iterable[torch.Tensor]) -> bytes:
    """Returns a SHA-256 digest of the dtypes, shapes and values of dense CPU tensors."""
    with concurrent.futures.ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return hashlib.sha256(b"".join(pool.map(_hash_tensor, tensors))).digest()


def is_dense_cpu_tensor(value: Any) -> bool:
    """Returns False for anything offloaded, sparse, quantized or of a tensor subclass."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout == torch.strided
        and not value.is_quantized
    )


def _list_modules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """This is several times faster than `model.modules()`, which builds every module's name."""
    modules = [model]
    for module in modules:
        if module._modules:
            modules += [child for child in module._modules.values() if child is not None]
    return modules


def _list_untrusted_hook_ids(module: torch.nn.Module) -> list[int]:
    """Returns the IDs of forward hooks that may change outputs. PyTorch never reuses an ID."""
    return [
        hook_id
        for hooks in (module._forward_hooks, module._forward_pre_hooks)
        for hook_id, hook in hooks.items()
        if not str(getattr(hook, "__module__", "")).startswith(_TRUSTED_HOOK_PACKAGES)
    ]


def _describe_runtime_settings(modules: list[torch.nn.Module]) -> str:
    """Returns a string that identifies the autocast dtype and the state of PEFT's adapters."""
    autocast_dtype = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    adapter_states = [
        [vars(module).get(name) for name in _ADAPTER_ATTRIBUTES]
        for module in modules
        if "_active_adapter" in vars(module)
    ]
    return repr((autocast_dtype, adapter_states))


def take_snapshot(model: torch.nn.Module) -> object:
    """Returns a value that compares unequal after any detectable change to the model.

    It reads no weight values, so it is cheap enough for every pass.
    """
    modules = _list_modules(model)
    weight_versions = [
        (id(weight), 0 if weight.is_inference() else weight._version)
        for module in modules
        for weight in module._parameters.values()
        if weight is not None
    ]
    hook_ids = [
        hook_id
        for module in modules
        if module._forward_hooks or module._forward_pre_hooks
        for hook_id in _list_untrusted_hook_ids(module)
    ]
    module_ids = list(map(id, modules))
    forward_ids = [
        id(get_patched_forward(module)) for module in modules if "forward" in vars(module)
    ]
    settings = _describe_runtime_settings(modules)
    return model.training, module_ids, weight_versions, hook_ids, forward_ids, settings


def _compute_checksum(tensor: torch.Tensor) -> int:
    """Sums all bytes as 64-bit integers, at memory bandwidth. SHA-256 is about ten times slower."""
    data = _view_bytes(tensor)
    is_aligned = len(data) % 8 == 0 and data.storage_offset() % 8 == 0
    if not is_aligned:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return int(data.view(torch.int64).sum())


def _get_revision(tensor: torch.Tensor) -> tuple[int, int | None, int | None]:
    """Returns a value that changes when `tensor` is written.

    PEFT merges and swaps adapters through `.data`, which leaves the version counter unchanged, and
    a tensor created under inference_mode has no counter. Only those cases compute a checksum.
    """
    version = None if tensor.is_inference() else tensor._version
    needs_checksum = version is None or "peft" in sys.modules
    return tensor.data_ptr(), version, _compute_checksum(tensor) if needs_checksum else None


class ModelHasher:
    """Computes a digest of a model's weights, modules, configuration and active adapters."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        # The revisions of the weights, and their digest. One tuple keeps updates thread-safe.
        self._cached_weights_digest: tuple[object, bytes] = (None, b"")

    def find_unhashable_reason(self) -> str | None:
        """Returns why the digest might not determine the model's K and V, or None if it does."""
        if self._model.training:
            return "the model is in training mode"
        for name, module in self._model.named_modules(prefix="model"):
            # PEFT's new layers start in training mode, whatever the model's mode is.
            if isinstance(module, torch.nn.Dropout) and module.training and module.p > 0:
                return f"{name} is in training mode"
            if _list_untrusted_hook_ids(module):
                return f"{name} has a forward hook"
            # accelerate installs its hooks by replacing forward().
            if get_patched_forward(module) is not None and "_hf_hook" not in vars(module):
                return f"{name}.forward has been replaced"
        for name, tensor in self._get_state_tensors().items():
            if not is_dense_cpu_tensor(tensor):
                return f"{name} is quantised or offloaded, so it cannot be hashed"
        return None

    def compute_digest(self) -> bytes:
        """Returns the digest. `find_unhashable_reason()` must be None.

        The weights are hashed again only if one has been written since the last call.
        """
        state = self._get_state_tensors()
        revisions = [(name, _get_revision(tensor)) for name, tensor in state.items()]
        cached_revisions, weights_digest = self._cached_weights_digest
        if revisions != cached_revisions:
            weights_digest = hash_tensors(state.values())
            self._cached_weights_digest = revisions, weights_digest
        modules = _list_modules(self._model)
        settings = (
            [(type(module).__module__, type(module).__qualname__) for module in modules],
            transformers.__version__,
            self._model.config.to_json_string(),
            list(state),
            _describe_runtime_settings(modules),
        )
        return hashlib.sha256(weights_digest + repr(settings).encode()).digest()

    def _get_state_tensors(self) -> dict[str, Any]:
        """Returns the state dict and the non-persistent buffers.

        Dynamic RoPE and LongRoPE replace `inv_freq` during passes, so it is excluded for them.
        """
        rope = getattr(self._model.config.get_text_config(decoder=True), "rope_parameters", None)
        has_variable_rope = "dynamic" in repr(rope) or "longrope" in repr(rope)
        return self._model.state_dict(keep_vars=True) | {
            name: buffer
            for name, buffer in self._model.named_buffers()
            if not (has_variable_rope and name.endswith("inv_freq"))
            or name.endswith("original_inv_freq")
        }
