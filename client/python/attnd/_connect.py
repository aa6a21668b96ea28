"""Connects to one server, or to a cluster of servers."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from attnd import _arguments, _native
from attnd._client import Client
from attnd._errors import invalid_argument_error
from attnd._sequence import Sequence


class Tls(NamedTuple):
    """The paths of the PEM files for a TLS connection.

    Attributes:
        ca: The CA certificates to trust. Default: the system's.
        cert: The client's certificate, for mutual TLS.
        key: The client's private key, for mutual TLS.
    """

    ca: str | os.PathLike[str] = ""
    cert: str | os.PathLike[str] = ""
    key: str | os.PathLike[str] = ""


TlsOption: TypeAlias = Tls | str | os.PathLike[str] | bool | None


class Cluster(Client):
    """A client of several servers, from `connect_all`. `info()` sums their sizes and counts."""

    def servers(self) -> list[str]:
        """Returns the addresses of the servers that respond."""
        return self._native.servers()

    def servers_of(self, sequence: Sequence) -> list[str]:
        """Returns the server address of each shard of `sequence`. See `split` in `connect_all`."""
        return self._native.servers_of(sequence._native)

    def drain(self, address: str, timeout: float = 60) -> None:
        """Stops placing sequences on a server, and moves this client's sequences off it.

        Each sequence moves between two of its forward passes.

        Args:
            address: The server's address, as `servers()` returns it.
            timeout: The call fails if none of the remaining sequences finishes its forward pass
                within this many seconds.
        """
        self._native.drain(address, _arguments.to_timeout(timeout))

    def undrain(self, address: str) -> None:
        """Allows sequences to be placed on a drained server again."""
        self._native.undrain(address)


def connect(
    address: str = "127.0.0.1:7411",
    *,
    token: str | None = None,
    tls: TlsOption = None,
    timeout: float = 120,
    shared_memory: bool = True,
) -> Client:
    """Connects to a server.

    Args:
        address: `HOST:PORT` or `unix:PATH`.
        token: An authentication token. It is sent only over TLS, or to the local machine.
        tls: True to trust the system's CAs, the path of a CA certificate, or a `Tls`.
        timeout: The longest wait for any one reply, in seconds.
        shared_memory: Whether to use shared memory if the server is local and offers it.

    Raises:
        Error: UNAVAILABLE if nothing listens at `address`, or INVALID_ARGUMENT.
    """
    return Client(_native.connect(address, _make_options(token, tls, timeout, shared_memory)))


def connect_all(
    addresses: str | Iterable[str],
    *,
    split: int | None = None,
    token: str | None = None,
    tls: TlsOption = None,
    timeout: float = 120,
    shared_memory: bool = True,
) -> Cluster:
    """Connects to several servers, and returns one client that places sequences among them.

    Args:
        addresses: One or more of `HOST:PORT` and `unix:PATH`. A host name stands for all of its
            DNS addresses, including those that are added later.
        split: If set, each sequence is divided into shards of this many tokens. A new shard is
            placed on the server with the most free capacity.
        token, tls, timeout, shared_memory: See `connect`.

    Raises:
        Error: UNAVAILABLE if no server can be used, or INVALID_ARGUMENT.
    """
    address_list = [addresses] if isinstance(addresses, str) else list(addresses)
    if not all(isinstance(address, str) for address in address_list):
        raise invalid_argument_error(
            f"addresses is {address_list}; expected each as a str, HOST:PORT or unix:PATH"
        )
    shard_tokens = 0 if split is None else _arguments.to_int("split", split)
    if split is not None and (isinstance(split, bool) or shard_tokens < 1):
        raise invalid_argument_error(
            f"split is {split}; expected the number of tokens in a shard, or None"
        )
    options = _make_options(token, tls, timeout, shared_memory)
    return Cluster(_native.connect_all(address_list, options, shard_tokens))


def _make_options(
    token: str | None, tls: TlsOption, timeout: float, shared_memory: bool
) -> _native.ConnectOptions:
    if not isinstance(token, str | None):
        raise invalid_argument_error(f"token is a {type(token).__name__}; expected a str")
    options = _native.ConnectOptions()
    if tls is not None and tls is not False:
        if not isinstance(tls, Tls):
            tls = Tls() if tls is True else Tls(ca=tls)
        files = _native.TlsFiles()
        files.ca = os.fspath(tls.ca)
        files.cert = os.fspath(tls.cert)
        files.key = os.fspath(tls.key)
        options.tls = files
    options.timeout = _arguments.to_timeout(timeout)
    options.token = token or ""
    options.shared_memory = bool(shared_memory)
    return options
