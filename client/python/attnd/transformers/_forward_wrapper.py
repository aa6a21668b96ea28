"""Replaces the forward() of one module instance, reversibly."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch


class ForwardWrapper:
    """Installs itself as `module.forward`, and passes each call to `handler`.

    `handler` receives the wrapped forward() and a dict of all arguments by name. In that dict,
    `past_key_values` is renamed to `cache`.
    """

    def __init__(
        self, module: torch.nn.Module, handler: Callable[[Any, dict[str, Any]], Any]
    ) -> None:
        self.__wrapped__ = module.forward  # generate() reads the signature through this name.
        self._module = module
        self._handler: Callable[[Any, dict[str, Any]], Any] | None = handler
        self._previous_instance_forward = vars(module).get("forward")
        self._parameter_names = list(inspect.signature(type(module).forward).parameters)[1:]
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._handler is None:
            return self.__wrapped__(*args, **kwargs)
        arguments = dict(**dict(zip(self._parameter_names, args, strict=False)), **kwargs)
        if (cache := arguments.pop("past_key_values", None)) is not None:
            arguments["cache"] = cache
        return self._handler(self.__wrapped__, arguments)

    def remove(self) -> None:
        """Uninstalls the wrapper. If other code has wrapped it, it stays and only delegates."""
        self._handler = None
        attributes = vars(self._module)
        if attributes.get("forward") is self:
            del attributes["forward"]
            if self._previous_instance_forward is not None:
                attributes["forward"] = self._previous_instance_forward


def get_patched_forward(module: torch.nn.Module) -> Any:
    """Returns the function that code outside the adapter assigned to `module.forward`, or None."""
    forward = vars(module).get("forward")
    while isinstance(forward, ForwardWrapper):
        forward = forward.__wrapped__
    is_original_method = getattr(forward, "__self__", None) is module and (
        getattr(forward, "__func__", None) is type(module).forward
    )
    return None if is_original_method else forward
