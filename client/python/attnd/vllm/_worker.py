"""The worker, which holds a block pool in place of vLLM's KV cache. Each rank has its own."""

import contextlib
import dataclasses
from typing import Any
from unittest import mock

import torch
from vllm.logger import init_logger
from vllm.v1.core import kv_cache_planning
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder

import attnd
from attnd.vllm._server_model import bind_attention_modules, create_server_model
from attnd.vllm._settings import EMBEDDED, create_client, get_server_address
from attnd.vllm._torch_worker import TorchWorker
from attnd.vllm._unsupported import refuse_features

# vLLM prints only the loggers under its own name.
_logger = init_logger("vllm.attnd")


class AttndWorker(TorchWorker):
    _pool: attnd.BlockPool | None = None

    def init_device(self) -> None:
        # This comes first, so that a wrong address or token fails before the weights are loaded.
        self._client = create_client(torch.get_num_threads())
        page_tokens = self._client.info().page_tokens
        if not self.cache_config.user_specified_block_size:
            self.cache_config.block_size = page_tokens
        if self.cache_config.block_size % page_tokens != 0:
            raise ValueError(
                f"--block-size is {self.cache_config.block_size}; expected a multiple of attnd's "
                f"page size, {page_tokens}"
            )
        super().init_device()

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self._modules = bind_attention_modules(self.vllm_config)
        self._model = create_server_model(self._client, self.model_config, self._modules)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        # The sinks are part of the model's definition in attnd.
        has_sinks = any(layer.sinks for layer in self._model.layers)
        refuse_features({"reloading the weights of a model with attention sinks": has_sinks})
        super().reload_weights(*args, **kwargs)

    def determine_available_memory(self) -> int:
        """Returns the size from which vLLM computes the number of blocks that attnd has room for.

        It differs from attnd's own bytes if the pool is quantized.
        """
        config = self.vllm_config
        groups = kv_cache_planning.get_global_kv_cache_groups(
            config, [self.get_kv_cache_layer_configs()]
        )
        block_count = self._model.get_max_block_count(**self._describe_groups(groups))
        if get_server_address() != EMBEDDED:
            block_count //= self.parallel_config.tensor_parallel_size
        self._check_block_count(block_count, groups)
        block_bytes: int = kv_cache_planning._pool_bytes_per_block_from_builder(
            get_kv_cache_config_builder(config), config, groups
        )
        return block_count * block_bytes

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        # The runner then allocates no cache. attnd's blocks need no zeroing.
        with mock.patch(
            "vllm.v1.worker.cpu.standalone_model_runner.init_kv_cache", return_value={}
        ):
            super().initialize_from_config(
                dataclasses.replace(kv_cache_config, needs_kv_cache_zeroing=False)
            )
        self._pool = self._model.reserve_block_pool(
            kv_cache_config.num_blocks, **self._describe_groups(kv_cache_config.kv_cache_groups)
        )
        for group_index, attention_groups in enumerate(self.model_runner.attn_groups):
            for attention_group in attention_groups:
                builder = attention_group.get_metadata_builder()
                builder.pool, builder.group_index = self._pool, group_index
        _logger.info(
            "Reserved %d blocks of %s for %s in attnd (%s)",
            kv_cache_config.num_blocks,
            self._model.kv_type,
            self._model.name,
            get_server_address(),
        )

    def execute_model(self, scheduler_output: Any) -> Any:
        # vLLM copies blocks only for layers with recurrent state, which are refused at start-up.
        if scheduler_output.kv_cache_block_copies:
            raise NotImplementedError("attnd's vLLM plugin does not support block copies")
        try:
            return super().execute_model(scheduler_output)
        except attnd.Error as error:
            # vLLM's prefix cache refers to the blocks, so a new pool cannot replace this one.
            raise RuntimeError(
                f"vLLM must stop, because it cannot use its block pool in attnd "
                f"({get_server_address()}): {error}"
            ) from error

    def shutdown(self) -> None:
        if self._pool is not None:
            # If the server is unreachable, the pool's lease expires instead.
            with contextlib.suppress(attnd.Error):
                self._pool.release()
        super().shutdown()

    def _describe_groups(self, groups: list[Any]) -> dict[str, Any]:
        """Converts vLLM's KV cache groups to the arguments of `reserve_block_pool`."""
        layer_groups = [
            [
                module.impl.layer_index
                for name, module in self._modules.items()
                if (module.kv_sharing_target_layer_name or name) in group.kv_cache_specs
            ]
            for group in groups
        ]
        return {
            "block_tokens": [group.block_size for group in groups],
            "layer_groups": layer_groups,
        }

    def _check_block_count(self, block_count: int, groups: list[Any]) -> None:
        """Raises if `block_count` is too small, since vLLM's own error is about GPU memory."""
        is_length_automatic = self.model_config.original_max_model_len == -1
        # vLLM reserves one more block as the null block.
        required_count = self.cache_config.num_gpu_blocks_override or 1 + sum(
            1 if is_length_automatic else group.max_allocated_blocks_per_request(self.vllm_config)
            for group in groups
        )
        if block_count < required_count:
            raise ValueError(
                f"attnd ({get_server_address()}) has room for {block_count} blocks, but vLLM needs "
                f"{required_count}; increase attnd's cache size or the tenant's quota, or decrease "
                "--max-model-len or --num-gpu-blocks-override. The pool of a vLLM that was killed "
                "stays reserved until its lease expires."
            )
