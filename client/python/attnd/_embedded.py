"""Starts an engine in this process."""

from __future__ import annotations

from attnd import _arguments, _native
from attnd._client import Client
from attnd._errors import invalid_argument_error


def start_engine(
    cache_size: int | str = "1GiB",
    backend: str = "auto",
    threads: int = 0,
    *,
    device: str = "",
    page_tokens: int = 0,
    batch_invariant: bool = False,
) -> Client:
    """Starts an engine in this process, and returns its client.

    The engine runs while the client, or any object that was created through it, exists. Leases do
    not expire, and calls have no timeout.

    Args:
        cache_size: The capacity of the KV cache: a number of bytes, a size such as "512MiB", or
            "auto" for half of the memory that the process may use.
        backend: "auto", "cpu", "vulkan" or "reference".
        threads: The number of compute threads, or 0 for one per available core.
        device: A Vulkan device's index, or part of its name.
        page_tokens: The number of tokens in a page, or 0 for the backend's default.
        batch_invariant: Whether outputs are bitwise independent of batching and of `threads`.

    Raises:
        Error: INVALID_ARGUMENT for an invalid option, or a cache that does not fit in memory.
    """
    if not isinstance(backend, str):
        raise invalid_argument_error(f"backend is {backend!r:.80}; expected a str")
    if not 0 <= (thread_count := _arguments.to_int("threads", threads)) < 2**31:
        raise invalid_argument_error(f"threads is {threads}; expected a thread count, or 0")
    options = _native.EmbeddedOptions()
    options.cache_bytes = _native.parse_cache_size(str(cache_size))
    options.backend = backend
    options.threads = thread_count
    options.device = str(device)
    options.page_tokens = _arguments.to_int("page_tokens", page_tokens)
    options.batch_invariant = bool(batch_invariant)
    return Client(_native.start_engine(options))
