"""A sequence: the KV cache of one conversation on the server."""

from __future__ import annotations

from typing import Any, Self

from attnd import _arguments, _native


class Sequence:
    """The KV cache of one conversation, for every layer. `Model.open_sequence` creates it.

    Dropping the last reference, or leaving a `with` block, releases it. `copy.deepcopy` forks it.
    Only one thread may use it at a time. A call that needs the server raises `Error` with code
    NOT_FOUND after the sequence was released, its lease expired, or the server restarted.
    """

    def __init__(self, native: _native.Sequence) -> None:
        self._native = native

    @property
    def handle(self) -> str:
        """The string that `Model.adopt` takes, in any process. It grants access: keep it secret."""
        return self._native.handle

    @property
    def min_truncate(self) -> int:
        """The shortest length that `truncate` accepts. Sliding windows raise it above 0."""
        return self._native.min_truncate()

    def length(self, layer: int = 0) -> int:
        """Returns the number of tokens that have been appended to the layer with this index."""
        return self._native.length(layer)

    def fork(self) -> Sequence:
        """Returns a copy that shares this sequence's pages, with copy-on-write."""
        return Sequence(self._native.fork())

    def truncate(self, length: int) -> None:
        """Truncates every layer to at most `length` tokens. See `min_truncate`."""
        self._native.truncate(length)

    def keep_path(self, nodes: Any) -> None:
        """Keeps one path of a speculation tree, and discards the tree's other tokens.

        Call it after every layer has run a step with `parents=`.

        Args:
            nodes: Token indices within the tree, from a root downwards.
        """
        self._native.keep_path(_arguments.to_int_list("nodes", nodes))

    @property
    def named_tokens(self) -> int:
        """The number of token IDs registered by `Model.open_sequence` and `extend_tokens`."""
        return self._native.named_tokens()

    def extend_tokens(self, tokens: Any) -> None:
        """Registers more token IDs, so that their pages can enter the prefix cache.

        Args:
            tokens: The IDs that follow the `named_tokens` registered so far. Their K and V may be
                appended before or after this call.
        """
        self._native.extend_tokens(_arguments.to_token_ids(tokens))

    def reserve(self, tokens: int) -> None:
        """Allocates pages for `tokens` more tokens, so that a full cache cannot reject them."""
        self._native.reserve(tokens)

    def release(self) -> None:
        """Frees the sequence on the server."""
        self._native.release()

    def detach(self) -> str:
        """Gives up ownership, and returns the handle for `Model.adopt`.

        This client no longer renews or releases the sequence, so another must adopt it before its
        lease expires.

        Raises:
            Error: ABORTED if an asynchronous step failed and its error has not been reported.
        """
        self._native.synchronize()
        self._native.detach()
        return self.handle

    def __deepcopy__(self, memo: dict[int, Any]) -> Sequence:
        return self.fork()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        # An unresponsive server may be the reason for an exception such as KeyboardInterrupt, so
        # the exception must not wait for a reply.
        if exception_type is None:
            self.release()
        else:
            self._native.release_in_background()
