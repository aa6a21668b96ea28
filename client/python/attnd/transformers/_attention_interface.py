"""Registers the "attnd" attention implementation with transformers.

The implementation passes each layer's call to the current pass's handler. That handler either
sends the call to the server (`ServerPass`) or only records it (`ProbeCache`).
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from attnd import Error
from attnd._errors import invalid_argument_error
from attnd.transformers._attention_call import AttentionCall, check_options, make_attention_call
from attnd.transformers._latent import get_up_projections, has_kv_expansion_bypass
from attnd.transformers._mask import make_mask_spec, validate_mask

IMPLEMENTATION = "attnd"

# A handler returns the attention output, [batch, tokens, heads, dim].
AttentionHandler: TypeAlias = Callable[[AttentionCall], torch.Tensor]
_current_handler: contextvars.ContextVar[AttentionHandler] = contextvars.ContextVar("attnd_handler")


@contextlib.contextmanager
def use_attention_handler(handler: AttentionHandler) -> Iterator[None]:
    """Sends this thread's attention calls to `handler` for the duration of a `with` block."""
    token = _current_handler.set(handler)
    try:
        yield
    finally:
        _current_handler.reset(token)


def has_attention_handler() -> bool:
    return _current_handler.get(None) is not None


def _compute_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Implements transformers' `AttentionInterface`. It returns no attention weights."""
    handler = _current_handler.get(None)
    if handler is None:
        raise invalid_argument_error(
            "this model is set to use attnd but is not attached; call attach() on it"
        )
    check_options(module, options)
    mask = validate_mask(attention_mask)
    if has_kv_expansion_bypass(module):
        # Absorb K's up-projection into Q, and apply V's to the output. See _latent.py.
        k_weights, v_weights = get_up_projections(module)
        q_nope, q_rope = query.tensor_split([k_weights.shape[1]], dim=3)
        absorbed_q = torch.cat([torch.einsum("bhtd,hdl->bhtl", q_nope, k_weights), q_rope], dim=3)
        options["scaling"] = options.get("scaling") or query.shape[3] ** -0.5
        out = handler(make_attention_call(absorbed_q, key, value, mask, options, is_latent=True))
        out = torch.einsum("bthl,hdl->bthd", out, v_weights)
    else:
        out = handler(make_attention_call(query, key, value, mask, options, is_latent=False))
    if query.requires_grad or key.requires_grad or value.requires_grad:
        out = RaiseOnBackward.apply(out, query, key, value)
    return out, None


AttentionInterface.register(IMPLEMENTATION, _compute_attention)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask_spec)


class RaiseOnBackward(torch.autograd.Function):
    """Makes a backward pass fail. Otherwise it would silently omit the gradients of attention."""

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise Error("UNIMPLEMENTED", "attnd computes no gradients; detach the model to train it")
