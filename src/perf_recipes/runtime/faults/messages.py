"""Sentences for failures."""

from collections.abc import Sequence

import torch

from perf_recipes.config import ConfigContainer

LISTED = 8


def name_ranks(ranks: Sequence[int], hosts: Sequence[str], count: int | None = None) -> str:
    """Such as "rank 3 (node1)" or "ranks 2 (node1), 3 (node1)". `count` is of all, if `ranks` are only the first."""
    named, count = ranks[:LISTED], count or len(ranks)
    listed = ", ".join(f"{rank} ({hosts[rank]})" for rank in named)
    return f"rank{'s' * (count > 1)} {listed}" + f" and {count - len(named)} more" * (count > len(named))


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


def is_lost_peer(error: BaseException) -> bool:
    """Whether it may be no more than the echo of another rank's failure."""
    text = str(error).lower()
    return isinstance(error, torch.distributed.DistError) or "gloo" in text or "nccl" in text


def memory_advice(cfg: ConfigContainer) -> str:
    """The settings that would free memory and are not yet at their limit, the cheapest in speed first."""
    model, batch = cfg.model, cfg.train.micro_batch_size
    helps = {
        f"a smaller micro-batch (-mb {max(n for n in range(1, max(batch, 2)) if batch % n == 0)})": batch > 1,
        "no CUDA graphs (--cuda_graph_impl none)": model.cuda_graph_impl != "none",
        f"more expert parallelism (-ep {2 * model.expert_model_parallel_size})": (
            (model.num_moe_experts or 1) % (2 * model.expert_model_parallel_size) == 0
        ),
        f"more pipeline stages (-pp {2 * model.pipeline_model_parallel_size})": (
            model.num_layers >= 2 * model.pipeline_model_parallel_size
        ),
        f"more tensor parallelism (-tp {2 * model.tensor_model_parallel_size})": (
            model.num_query_groups % (2 * model.tensor_model_parallel_size) == 0
        ),
        "full recompute (model.recompute_granularity=full model.recompute_method=uniform "
        "model.recompute_num_layers=1)": model.recompute_granularity != "full",
        f"shorter sequences (-sl {model.seq_length // 2})": model.seq_length > 1,
    }
    options = "; ".join(option for option, applies in helps.items() if applies)
    return f"To reduce memory use, try: {options}. Validate the change with `perf-recipes check` first."
