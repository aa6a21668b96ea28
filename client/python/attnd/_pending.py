"""The result of an asynchronous step."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from typing import Any

from attnd import _arrays, _native
from attnd._arrays import Array


class Pending:
    """A step that was started with `wait=False`. Call `result()` on it, or `await` it.

    Do not modify the step's inputs or read its output until it has finished. Dropping the last
    reference waits for the step. Interrupting `result()`, or cancelling an `await`, cancels it.
    """

    def __init__(self, native: _native.PendingStep, output: _arrays.Output | None) -> None:
        self._native = native
        self._output = output

    def done(self) -> bool:
        """Returns whether the step has succeeded or failed. It does not block."""
        return self._native.done()

    def result(self) -> Array:
        """Waits for the step, and returns or raises what it would have with `wait=True`."""
        self._native.wait()
        return None if self._output is None else self._output.get_result()

    def __await__(self) -> Generator[Any, None, Array]:
        if not self.done():
            try:
                yield from asyncio.to_thread(self._native.join).__await__()
            except asyncio.CancelledError:
                self._native.cancel()
                raise
        return self.result()
