"""Creates the server's model for a transformers model in one dtype."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from attnd import Client, Error, Model
from attnd._arguments import get_type_name
from attnd.transformers._probe import ProbeResult, probe_model
from attnd.transformers._unsupported import UnsupportedFeatureError

# The fingerprint is a constant. The digest of the weights goes in each sequence's salt instead,
# because PEFT can change the weights while a model is attached.
_FINGERPRINT = "salted"
_SUPPORTED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclasses.dataclass(frozen=True)
class ServerModelOptions:
    """The arguments of `attach` that define the server's model."""

    kv_type: Any
    k_type: Any
    v_type: Any
    name: str | None
    rewind: int


@dataclasses.dataclass(frozen=True)
class ServerModel:
    """A model on the server, with the options and the probe result that it was created from."""

    client: Client
    options: ServerModelOptions
    model: Model
    dtype: torch.dtype  # The decoder's dtype when it was probed.
    probe: ProbeResult
    page_tokens: int
    has_fingerprint: bool  # The prefix cache requires a fingerprint.

    def __deepcopy__(self, memo: dict[int, Any]) -> ServerModel:
        """Makes a deep copy of an attached model share this connection."""
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle an attached model; call attnd.transformers.detach() first")

    def check_kv_dtype(self, dtype: torch.dtype) -> None:
        """Rejects K or V that the default cache type would round, as after a cast of one layer."""
        if self.options.kv_type is not None or dtype in self.probe.kv_dtypes:
            return
        if torch.promote_types(dtype, self.dtype) != self.dtype:
            raise UnsupportedFeatureError(
                f"K or V in {dtype}, which its {self.model.kv_type} cache would round; "
                "cast the whole model, or attach it with an explicit kv_type"
            )


def create_server_model(
    model: PreTrainedModel, client: Client, options: ServerModelOptions
) -> ServerModel:
    """Probes `model`, which must use the "attnd" implementation, and creates it on the server."""
    dtype = model.get_decoder().dtype
    if dtype not in _SUPPORTED_DTYPES:
        raise UnsupportedFeatureError(
            f"weights in {dtype}; cast it to float32, float16 or bfloat16"
        )
    probe = probe_model(model)
    kv_type = get_type_name(dtype if options.kv_type is None else options.kv_type)
    layers = [
        dataclasses.replace(layer, k_type=options.k_type, v_type=options.v_type)
        for layer in probe.layers
    ]
    # Models with equal definitions can share a name, because only sequences depend on the weights.
    definition = repr((layers, kv_type, options.rewind))
    definition_hash = hashlib.sha256(definition.encode()).hexdigest()[:12]
    name = options.name or f"{model.config.model_type}-{definition_hash}"
    has_fingerprint = True
    try:
        created_model = client.create_model(
            name, layers, kv_type, fingerprint=_FINGERPRINT, rewind=options.rewind
        )
    except Error as error:
        if error.code != "ALREADY_EXISTS":
            raise
        # A model file may have defined the same layers under this name, with no fingerprint.
        created_model = client.create_model(name, layers, kv_type, rewind=options.rewind)
        has_fingerprint = False
    page_tokens = client.info().page_tokens
    return ServerModel(client, options, created_model, dtype, probe, page_tokens, has_fingerprint)


def recreate_after_cast(
    previous: ServerModel, model: PreTrainedModel, dtype: torch.dtype
) -> ServerModel:
    """Creates the server's model for the new `dtype`. It probes again, as a cast rounds sinks."""
    try:
        return create_server_model(model, previous.client, previous.options)
    except Error as error:
        if error.code != "ALREADY_EXISTS":
            raise
        raise UnsupportedFeatureError(
            f"been cast from {previous.dtype} to {dtype}, which needs a different model on the "
            f"server than name={previous.options.name!r}; attach it with another name"
        ) from error
