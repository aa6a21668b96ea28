"""The exception that every failed call raises."""

from collections.abc import Iterable
from typing import NamedTuple


class Fault(NamedTuple):
    """The error of one sequence in a failed call.

    Attributes:
        entry: The sequence's index in the call.
        reason: The cause, such as "CACHE_FULL".
        position: With "WRONG_POSITION", the sequence's position on the server.
        version: With "WRONG_POSITION", the sequence's version on the server.
    """

    entry: int
    reason: str
    position: int
    version: int


class Error(Exception):
    """A failed call.

    Attributes:
        code: The name of the gRPC status code, such as "INVALID_ARGUMENT".
        message: A description of the error.
        faults: A `Fault` for each sequence that caused the error. The list may be empty.
    """

    def __init__(
        self, code: str, message: str, faults: Iterable[tuple[int, str, int, int]] = ()
    ) -> None:
        self.code = code
        self.message = message
        self.faults = [Fault(*fault) for fault in faults]
        super().__init__(code, message, self.faults)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def invalid_argument_error(message: str) -> Error:
    return Error("INVALID_ARGUMENT", message)
