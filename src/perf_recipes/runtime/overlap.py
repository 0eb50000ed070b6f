"""The loop's part in overlapping data-parallel communication with compute."""

import contextlib
from collections.abc import Iterator
from typing import Any

from megatron.core.distributed import finalize_model_grads


def _per_chunk(chunks: list[Any], method: str) -> Any:
    """The schedules take a list for an interleaved pipeline, and a bare callable otherwise."""
    methods = [getattr(chunk, method) for chunk in chunks]
    return methods if len(methods) > 1 else methods[0]


def connect_gradients(config: Any, chunks: list[Any], optimizer: Any) -> None:
    """Tell the schedules how to scale, reduce and finalise gradients."""
    config.grad_scale_func = optimizer.scale_loss
    config.finalize_model_grads_func = finalize_model_grads
    ddp = chunks[0].ddp_config
    if ddp.overlap_grad_reduce or (ddp.use_megatron_fsdp and ddp.megatron_fsdp_version == 2):
        config.no_sync_func = _per_chunk(chunks, "no_sync")
        config.grad_sync_func = _per_chunk(chunks, "start_grad_sync")


class ParameterGather:
    """Switches the gather of updated parameters that runs under the next forward pass.

    It starts switched off. Until the optimizer has stepped there is nothing to gather, and with quantized
    parameters the gather buffer does not yet hold them.
    """

    def __init__(self, config: Any, chunks: list[Any], optimizer: Any) -> None:
        self._config, self._chunks, self._optimizer = config, chunks, optimizer
        ddp = chunks[0].ddp_config
        self._overlaps = ddp.overlap_param_gather and ddp.use_distributed_optimizer and not ddp.use_megatron_fsdp
        self._aligned = ddp.overlap_param_gather and ddp.align_param_gather
        self.on = self._overlaps  # as Megatron-Core's DDP leaves it
        self.switch_off(gather_now=False)

    def switch_on(self) -> None:
        if self._aligned:
            self._config.param_sync_func = _per_chunk(self._chunks, "start_param_sync")
        if self._overlaps and not self.on:
            for chunk in self._chunks:
                chunk.enable_forward_pre_hook()
            self.on = True

    def switch_off(self, *, gather_now: bool) -> None:
        """With `gather_now`, every rank holds the updated parameters afterwards."""
        if not self.on:
            return
        if gather_now:
            self._optimizer.prepare_model_params_for_param_sync()
        for chunk in self._chunks:
            chunk.disable_forward_pre_hook(param_sync=gather_now)
        self._config.param_sync_func, self.on = None, False

    @contextlib.contextmanager
    def completed(self) -> Iterator[None]:
        """Between steps, for work that needs the updated parameters on every rank and no gather of its own."""
        was_on = self.on
        self.switch_off(gather_now=True)
        yield
        if was_on:
            self.switch_on()
