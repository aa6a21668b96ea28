"""Client for attnd, which keeps a language model's KV cache and computes attention beside it."""

from attnd._block_pool import BatchPlan, BlockPool
from attnd._client import Client, ServerInfo
from attnd._connect import Cluster, Tls, connect, connect_all
from attnd._embedded import start_engine
from attnd._errors import Error, Fault
from attnd._layer import Layer, alibi_slopes
from attnd._model import Model
from attnd._pending import Pending
from attnd._sequence import Sequence

__all__ = [
    "BatchPlan",
    "BlockPool",
    "Client",
    "Cluster",
    "Error",
    "Fault",
    "Layer",
    "Model",
    "Pending",
    "Sequence",
    "ServerInfo",
    "Tls",
    "alibi_slopes",
    "connect",
    "connect_all",
    "start_engine",
]
