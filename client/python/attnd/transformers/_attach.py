"""The adapter's entry points, `attach` and `detach`."""

from __future__ import annotations

from typing import Any

import torch
from transformers import PreTrainedModel

from attnd import Client, Model, start_engine
from attnd.transformers._attachment import Attachment
from attnd.transformers._attention_interface import IMPLEMENTATION, has_attention_handler
from attnd.transformers._latent import bypass_kv_expansion, restore_kv_expansion
from attnd.transformers._prefix_sharing import PrefixSharing
from attnd.transformers._probe import check_config
from attnd.transformers._server_model import ServerModelOptions, create_server_model
from attnd.transformers._unsupported import translate_unsupported

# The decoder stores its Attachment under this name, so any model that contains it can find it.
_ATTACHMENT_ATTRIBUTE = "_attnd_attachment"


def attach(
    model: PreTrainedModel,
    client: Client | None = None,
    *,
    kv_type: Any = None,
    k_type: Any = None,
    v_type: Any = None,
    name: str | None = None,
    rewind: int = 64,
    share_prefixes: bool = False,
) -> Model:
    """Makes `model` keep its KV cache, and compute its attention, in attnd.

    It finds the model's layers by running a few short forward passes. If the model is already
    attached, the new settings replace the old ones. A call that fails leaves the model unchanged.

    Args:
        model: A causal decoder on the CPU, or a `PeftModel` that wraps one.
        client: A client from `attnd.connect`, `attnd.connect_all` or `attnd.start_engine`.
            Default: a new embedded engine on the CPU, with as many threads as PyTorch has.
        kv_type: The cache type. Default: the model's dtype, also after a later cast.
        k_type: The cache type of K. Default: `kv_type`.
        v_type: The cache type of V. Default: `kv_type`.
        name: The model's name on the server. Default: a name derived from the layers.
        rewind: With a sliding window, the cache can be cropped by its last forward pass and this
            many more tokens.
        share_prefixes: Whether to use the server's prefix cache. True declares that only PEFT's
            adapter calls modify the model, since other modifications cannot all be detected.

    Returns:
        The model on the server.

    Raises:
        attnd.Error: UNIMPLEMENTED if attnd cannot compute this model's attention exactly.
    """
    model = _unwrap_peft_model(model)
    options = ServerModelOptions(kv_type, k_type, v_type, name, rewind)
    with translate_unsupported(type(model).__name__):
        check_config(model)
        if client is None:
            client = start_engine("auto", "cpu", torch.get_num_threads())
        decoder = model.get_decoder()
        previous_attachment = vars(decoder).get(_ATTACHMENT_ATTRIBUTE)
        previous_implementation = decoder.config._attn_implementation
        try:
            _set_attention_implementation(model, IMPLEMENTATION)
            bypass_kv_expansion(decoder, has_attention_handler)
            server_model = create_server_model(model, client, options)
            prefix_sharing = PrefixSharing(model) if share_prefixes else None
        except BaseException:
            _set_attention_implementation(model, previous_implementation)
            if previous_attachment is None:
                restore_kv_expansion(decoder)
            raise
    if previous_attachment is not None:
        previous_attachment.remove_wrappers()
        if previous_implementation == IMPLEMENTATION:
            previous_implementation = previous_attachment.previous_implementation
    vars(decoder)[_ATTACHMENT_ATTRIBUTE] = Attachment(
        model, server_model, prefix_sharing, previous_implementation
    )
    return server_model.model


def detach(model: PreTrainedModel) -> None:
    """Restores the attention implementation of `model`. Does nothing if it is not attached."""
    decoder = _unwrap_peft_model(model).get_decoder()
    if (attachment := vars(decoder).pop(_ATTACHMENT_ATTRIBUTE, None)) is not None:
        attachment.remove_wrappers()
        _set_attention_implementation(attachment.model, attachment.previous_implementation)
        restore_kv_expansion(decoder)


def _unwrap_peft_model(model: Any) -> Any:
    """Returns a PeftModel's base model, because generate() calls only that model's forward()."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _set_attention_implementation(model: PreTrainedModel, implementation: Any) -> None:
    """Sets the implementation of the decoder only, so that an image encoder keeps its own."""
    decoder_config = model.get_decoder().config
    config = model.config
    names = [name for name in config.sub_configs if getattr(config, name) is decoder_config]
    model.set_attn_implementation({names[0]: implementation} if names else implementation)
