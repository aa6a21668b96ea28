"""Intercepts the forward passes of an attached model and of its decoder."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from transformers import DynamicCache, PreTrainedModel

from attnd import Error
from attnd.transformers._attention_interface import IMPLEMENTATION, use_attention_handler
from attnd.transformers._cache import BatchCache, convert_to_remote_cache
from attnd.transformers._forward_wrapper import ForwardWrapper
from attnd.transformers._history import TokenHistory
from attnd.transformers._inputs import PassInputs, UntrackableError, parse_inputs
from attnd.transformers._model_digest import take_snapshot
from attnd.transformers._prefix_sharing import PrefixSharing
from attnd.transformers._probe import ProbeCache
from attnd.transformers._retry import is_sequence_lost, retry_while_unavailable
from attnd.transformers._server_model import ServerModel, recreate_after_cast
from attnd.transformers._server_pass import ServerPass
from attnd.transformers._unsupported import translate_unsupported

Forward: TypeAlias = Callable[..., Any]


class Attachment:
    """The state of an attached model. It wraps two forward() methods.

    The decoder's wrapper sends attention to the server, and undoes a pass that fails. The outer
    model's wrapper receives the token IDs and `logits_to_keep`. It therefore records the IDs, uses
    the prefix cache, and prefills a lost cache again.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        server_model: ServerModel,
        prefix_sharing: PrefixSharing | None,
        previous_implementation: Any,
    ) -> None:
        self.model = model
        self.previous_implementation = previous_implementation
        self._decoder = model.get_decoder()
        self._server_model = server_model
        self._prefix_sharing = prefix_sharing
        # A model may be its own decoder, so the outer wrapper must be installed last.
        self._wrappers = [
            ForwardWrapper(self._decoder, self._call_decoder),
            ForwardWrapper(model, self._call_model),
        ]

    def remove_wrappers(self) -> None:
        for wrapper in reversed(self._wrappers):
            wrapper.remove()

    def _should_use_server(self, arguments: dict[str, Any]) -> bool:
        is_probe = isinstance(arguments.get("cache"), ProbeCache)
        return self._decoder.config._attn_implementation == IMPLEMENTATION and not is_probe

    def _should_create_cache(self, arguments: dict[str, Any]) -> bool:
        if arguments.get("cache") is not None:
            return False
        use_cache = arguments.get("use_cache")
        return bool(self._decoder.config.use_cache if use_cache is None else use_cache)

    def _get_server_model(self) -> ServerModel:
        """Returns the server's model for the decoder's current dtype."""
        if (dtype := self._decoder.dtype) != self._server_model.dtype:
            self._server_model = recreate_after_cast(self._server_model, self.model, dtype)
        return self._server_model

    def _call_decoder(self, forward: Forward, arguments: dict[str, Any]) -> Any:
        if not self._should_use_server(arguments):
            return forward(**arguments)
        if self._should_create_cache(arguments):
            arguments["cache"] = DynamicCache()
        with translate_unsupported(type(self.model).__name__):
            server_model = self._get_server_model()
            with convert_to_remote_cache(arguments.get("cache"), server_model.model) as batch_cache:
                server_pass = ServerPass(batch_cache, server_model)
                batch_cache.is_in_pass = True
                try:
                    with use_attention_handler(server_pass.run_attention):
                        output = forward(**arguments)
                    server_pass.commit()
                except BaseException as error:
                    batch_cache.roll_back(error)
                    if is_sequence_lost(error) and batch_cache.loss_message is not None:
                        reason = "the decoder was called directly, or the cache was lost twice"
                        raise batch_cache.make_loss_error(reason) from error
                    raise
                finally:
                    batch_cache.is_in_pass = False
        return output

    def _call_model(self, forward: Forward, arguments: dict[str, Any]) -> Any:
        if not self._should_use_server(arguments):
            return forward(**arguments)
        # position_ids may describe packed sequences. transformers detects those only if there is no
        # cache, so none is created for such a call.
        if arguments.get("position_ids") is None and self._should_create_cache(arguments):
            arguments["cache"] = DynamicCache()
        with translate_unsupported(type(self.model).__name__):
            # A failed pass is undone, so it is safe to repeat.
            run_pass = functools.partial(
                self._run_pass, forward, arguments, self._get_server_model()
            )
            try:
                return retry_while_unavailable(run_pass)
            except Error as error:
                if not is_sequence_lost(error):
                    raise
            return retry_while_unavailable(run_pass)  # This attempt first restores the lost cache.

    def _run_pass(
        self, forward: Forward, arguments: dict[str, Any], server_model: ServerModel
    ) -> Any:
        """Runs one pass, and records its token IDs if they determine its K and V."""
        cache = arguments.get("cache")
        with convert_to_remote_cache(cache, server_model.model) as batch_cache:
            if batch_cache.loss_message is not None:
                self._restore_lost_cache(forward, batch_cache, server_model)
            past_column_count = batch_cache.column_count
            try:
                if cache is None:
                    raise UntrackableError("the forward pass was given no cache")
                batch_cache.history.check_coverage(past_column_count)
                inputs = parse_inputs(self.model, arguments, past_column_count, server_model.probe)
                snapshot = take_snapshot(self.model)
                if past_column_count > 0:
                    batch_cache.history.check_next_pass(inputs, snapshot)
            except UntrackableError as reason:
                if self._prefix_sharing is not None:
                    self._prefix_sharing.warn_once(str(reason))
                batch_cache.history = dataclasses.replace(
                    batch_cache.history, untracked_reason=str(reason)
                )
                return forward(**arguments)
            if past_column_count == 0:
                return self._run_first_pass(forward, batch_cache, inputs, snapshot, server_model)
            output = forward(**arguments)
            batch_cache.history = batch_cache.history.extend(inputs)
            if self._prefix_sharing is not None:
                self._prefix_sharing.publish_later_pass(batch_cache, inputs, server_model)
            return output

    def _run_first_pass(
        self,
        forward: Forward,
        batch_cache: BatchCache,
        inputs: PassInputs,
        snapshot: object,
        server_model: ServerModel,
    ) -> Any:
        """Runs a pass on an empty cache, skipping the columns that the prefix cache holds."""
        digest, cached_column_count = None, 0
        try:
            if self._prefix_sharing is not None:
                digest, cached_column_count = self._prefix_sharing.open_sequences(
                    batch_cache, inputs, server_model
                )
            output = forward(**inputs.skip_columns(cached_column_count))
        except BaseException:
            batch_cache.clear()
            raise
        batch_cache.history = TokenHistory.from_first_pass(inputs, snapshot, digest)
        if digest is not None:
            batch_cache.register_token_ids()
        return output

    def _restore_lost_cache(
        self, forward: Forward, batch_cache: BatchCache, server_model: ServerModel
    ) -> None:
        """Prefills the recorded tokens again. It uses a new cache, so a failure can be retried."""
        try:
            replay_passes = batch_cache.history.plan_replay(self.model, batch_cache.stored_mask)
        except UntrackableError as reason:
            raise batch_cache.make_loss_error(str(reason)) from None
        cache = DynamicCache()
        with torch.no_grad(), convert_to_remote_cache(cache, server_model.model) as replacement:
            for arguments in replay_passes:
                self._run_pass(forward, arguments | {"cache": cache}, server_model)
        batch_cache.restore_sequences(replacement)
