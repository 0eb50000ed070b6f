"""Process groups and random seeds for one run."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import config as megatron_flags
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.multi_token_prediction import get_mtp_ranks

from perf_recipes.config import ConfigContainer
from perf_recipes.runtime.ranks import Ranks


@contextlib.contextmanager
def joined(cfg: ConfigContainer, ranks: Ranks, device: torch.device) -> Iterator[None]:
    """Join the job's process group, unless the caller already has."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        yield
        return
    store = None
    if ranks.rendezvous is None:
        store = dist.HashStore()  # type: ignore[attr-defined]
    else:
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = map(str, ranks.rendezvous)
    with _patient_threads(device.type == "cpu" and ranks.world_size > 1):
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            rank=ranks.rank,
            world_size=ranks.world_size,
            store=store,
            timeout=datetime.timedelta(minutes=cfg.dist.distributed_timeout_minutes),
        )
        with _undone_after(dist.destroy_process_group):
            yield


@contextlib.contextmanager
def _patient_threads(wanted: bool) -> Iterator[None]:
    """Threads that start in here do not take a core from a running one when they wake.

    Each gloo group has a thread that polls its sockets, and with no core to spare they cost more than the messages.
    """
    if not (wanted and hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER):
        yield
        return
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextlib.contextmanager
def parallel_groups(cfg: ConfigContainer, config: Any) -> Iterator[Any]:
    """Megatron-Core's process groups for the config's layout, with its random number generators seeded."""
    model = cfg.model
    megatron_flags.set_experimental_flag(cfg.dist.enable_megatron_core_experimental)
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=model.tensor_model_parallel_size,
        pipeline_model_parallel_size=model.pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size=model.virtual_pipeline_model_parallel_size,
        context_parallel_size=model.context_parallel_size,
        expert_model_parallel_size=model.expert_model_parallel_size,
        expert_tensor_parallel_size=model.expert_tensor_parallel_size,
        num_distributed_optimizer_instances=cfg.get("ddp.num_distributed_optimizer_instances"),
        expert_num_distributed_optimizer_instances=cfg.get("ddp.expert_num_distributed_optimizer_instances"),
        distributed_timeout_minutes=cfg.dist.distributed_timeout_minutes,
        pipeline_model_parallel_comm_backend=config.pipeline_model_parallel_comm_backend,
        hierarchical_context_parallel_sizes=config.hierarchical_context_parallel_sizes,
        high_priority_stream_groups=cfg.dist.high_priority_stream_groups,
        gtp_remat_size=config.gtp_weight_remat_size,
        expert_gtp_remat_size=config.expert_gtp_weight_remat_size,
        gtp_remat_num_sequence_shards=config.gtp_remat_num_sequence_shards,
        get_embedding_ranks=lambda stages, *_: _embedding_ranks(cfg, config, stages),
        create_gloo_process_groups=False,  # only the legacy checkpoint format uses them
    )
    groups = ProcessGroupCollection.use_mpu_process_groups()
    seed = cfg.rng.seed + 100 * groups.pp.rank()  # or every stage would start from the same weights
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(
        seed,
        te_rng_tracker=model.use_te_rng_tracker,
        use_cudagraphable_rng=model.cuda_graph_impl != "none",
        force_reset_rng=True,
    )
    with _undone_after(parallel_state.destroy_model_parallel):
        yield groups
        dist.barrier()  # a dispatcher's buffers are mapped into other ranks, which may still be using them


def _embedding_ranks(cfg: ConfigContainer, config: Any, stages: list[int]) -> list[int]:
    """The ranks of a pipeline that hold the input embedding. Megatron-Core copies it to them, and sums its gradient.

    By default those are the first and the last, whatever the last holds.
    """
    tied = stages[-1:] if cfg.model.share_embeddings_and_output_weights else []
    return sorted({stages[0], *tied, *get_mtp_ranks(stages, config)})


def from_first_rank[T](compute: Callable[[], T]) -> T:
    """Rank 0's result, on every rank."""
    result: list[Any] = [compute() if dist.get_rank() == 0 else None]
    if dist.get_world_size() > 1:
        dist.broadcast_object_list(result)
    value: T = result[0]
    return value


@contextlib.contextmanager
def _undone_after(undo: Callable[[], None]) -> Iterator[None]:
    """After an error only a lone process tidies up. Among several, that would wait for ranks that may never come."""
    try:
        yield
    except BaseException:
        if dist.get_world_size() == 1:
            undo()
        raise
    undo()
