"""What NVIDIA's features need of the loop at each step, beyond their settings."""

from collections.abc import Callable
from typing import Any

from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron.core.optimizer.optimizer_cuda_graph import OptimizerCudaGraphWrapper
from megatron.core.transformer.cuda_graphs import release_all_cuda_graphs
from megatron.core.transformer.moe.paged_stash import PagedStashRunner

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.backends.base import StepDuties, TrainingParts
from perf_recipes.runtime.backends.nvidia import weight_shards
from perf_recipes.runtime.backends.nvidia.graphs import LayerGraphs
from perf_recipes.runtime.optimizer import optimizer_parts


class NvidiaDuties(StepDuties):
    """CUDA graphs, paged stash, MXFP8's shared buffer and Megatron-FSDP."""

    def __init__(self, cfg: ConfigContainer, parts: TrainingParts) -> None:
        self._cfg, self._parts = cfg, parts
        weight_shards.connect(parts.config, parts.chunks)
        self._layer_graphs = LayerGraphs(cfg, parts) if cfg.model.cuda_graph_impl == "transformer_engine" else None
        self._gathers_through_gradients = (
            cfg.mixed_precision.reuse_grad_buf_for_mxfp8_param_ag and cfg.comm_overlap.overlap_param_gather
        )
        self._must_register = cfg.ddp.use_megatron_fsdp and cfg.ddp.nccl_ub and cfg.ddp.fsdp_manual_registration

    def _graphed(self, wrapper: Any, function: Callable[..., Any]) -> Any:
        config = self._parts.config
        return wrapper(function, config.cuda_graph_warmup_steps, config.cuda_graph_use_single_mempool)

    def forward_backward(self, schedule: Callable[..., Any]) -> Callable[..., Any]:
        config, chunks = self._parts.config, self._parts.chunks
        if config.cuda_graph_impl == "full_iteration":
            schedule = self._graphed(FullCudaGraphWrapper, schedule)
        if config.moe_expert_rank_capacity_factor is not None:  # reruns a step whose tokens overflowed the budget
            schedule = PagedStashRunner(
                config, self._gathers_through_gradients, chunks, self._parts.optimizer, schedule
            )
        if self._cfg.ddp.use_megatron_fsdp and self._cfg.get("ddp.megatron_fsdp_version") == 2:
            schedule = _finalizing_gradients(schedule, chunks[0].module.context)
        return schedule

    def update(self, step: Callable[[], Any]) -> Callable[[], Any]:
        if self._cfg.get("optimizer.optimizer_cuda_graph"):
            step = self._graphed(OptimizerCudaGraphWrapper, step)
        return step

    def before_step(self) -> None:
        if self._layer_graphs:
            self._layer_graphs.before_step()

    def after_zeroing(self) -> None:
        # MXFP8 weights are gathered in the gradient buffer, so they can be put there only once it has been zeroed.
        if self._gathers_through_gradients and self._parts.gather.on:
            for part in optimizer_parts(self._parts.optimizer):
                if isinstance(part, DistributedOptimizer):
                    part._copy_main_params_to_param_buffer()

    def after_update(self) -> None:
        if self._must_register:  # FSDP allocates its buffers during the first step; NCCL takes them all at once
            self._must_register = False
            for chunk in self._parts.chunks:
                if buffers := getattr(chunk, "param_and_grad_buffer", None):
                    buffers.manual_buffer_registration()

    def after_last_step(self) -> None:
        """A graph holds the buffers of NCCL and the dispatchers, which Megatron-Core would free before the graph."""
        for part in optimizer_parts(self._parts.optimizer):
            if getattr(part, "_cudagraphed_grad_copy", None):
                part._cudagraphed_grad_copy = None
        if self._parts.config.cuda_graph_impl == "full_iteration":
            FullCudaGraphWrapper.reset_cuda_graph()
        OptimizerCudaGraphWrapper.reset_cuda_graph()
        if self._layer_graphs:
            self._layer_graphs.close()
        release_all_cuda_graphs()

    def close(self) -> None:
        weight_shards.release(self._parts.config)
        if self._cfg.ddp.nccl_ub and not self._cfg.ddp.use_megatron_fsdp:
            for chunk in self._parts.chunks:  # NCCL cannot shut down while it holds them
                for buffer in chunk.buffers + chunk.expert_parallel_buffers:
                    buffer.deregister_nccl_mem_pools()


def _finalizing_gradients(schedule: Callable[..., Any], context: Any) -> Callable[..., Any]:
    """Megatron-FSDP 2 reduces across its outer dimension when this context ends."""
    from megatron.core.distributed.fsdp.src.megatron_fsdp.experimental import GradientFinalizationMode

    def run(**arguments: Any) -> Any:
        with context.finalize_gradients(mode=GradientFinalizationMode.REDUCE_OUTER):
            return schedule(**arguments)

    return run
