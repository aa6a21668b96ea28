"""Retries calls to a server that is briefly unreachable, and recognizes lost sequences."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from attnd import Error

# The client reconnects within 2 s of a server's restart.
_RECONNECT_TIMEOUT_SECONDS = 3.0
# A cluster client reports DATA_LOSS once a server has been unreachable for 10 s.
_FAILOVER_TIMEOUT_SECONDS = 15.0
_RETRY_INTERVAL_SECONDS = 0.05

Result = TypeVar("Result")


def is_sequence_lost(error: BaseException) -> bool:
    """Returns whether `error` reports a sequence lost to a restart, a crash or an expired lease."""
    return isinstance(error, Error) and error.code in ("NOT_FOUND", "DATA_LOSS")


def retry_while_unavailable(call: Callable[[], Result]) -> Result:
    """Repeats `call`, which must be safe to repeat, while it fails with UNAVAILABLE.

    The timeout starts at the first failure.
    """
    first_failure_time = None
    while True:
        try:
            return call()
        except Error as error:
            first_failure_time = first_failure_time or time.monotonic()
            can_fail_over = any(fault.reason == "SERVER_LOST" for fault in error.faults)
            timeout = _FAILOVER_TIMEOUT_SECONDS if can_fail_over else _RECONNECT_TIMEOUT_SECONDS
            if error.code != "UNAVAILABLE" or time.monotonic() - first_failure_time >= timeout:
                raise
        time.sleep(_RETRY_INTERVAL_SECONDS)
