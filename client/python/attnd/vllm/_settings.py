"""Reads the plugin's environment variables. An empty variable counts as unset."""

import os
from pathlib import Path

import attnd

EMBEDDED = "embedded"


def get_server_address() -> str:
    """Returns an address, `EMBEDDED`, or an empty string if the plugin is off."""
    return os.environ.get("ATTND_SERVER", "")


def get_kv_type() -> str | None:
    return os.environ.get("ATTND_KV_TYPE") or None


def create_client(thread_count: int = 0) -> attnd.Client:
    """Connects to the server, or starts an embedded engine with `thread_count` threads."""
    address = get_server_address()
    if address == EMBEDDED:
        return attnd.start_engine(
            cache_size=os.environ.get("ATTND_CACHE_SIZE") or "2GiB",
            backend=os.environ.get("ATTND_BACKEND") or "auto",
            threads=thread_count,
        )
    return attnd.connect(address, token=_read_token(), tls=_get_tls())


def _read_token() -> str | None:
    path = os.environ.get("ATTND_TOKEN_FILE")
    return Path(path).read_text(encoding="utf-8-sig").strip() if path else None


def _get_tls() -> attnd.Tls | None:
    ca, cert, key = (os.environ.get(f"ATTND_TLS_{name}", "") for name in ("CA", "CERT", "KEY"))
    if not (ca or cert or key):
        return None
    return attnd.Tls("" if ca == "system" else ca, cert, key)
