"""The two grids of ranks: one for the dense layers and one for the experts. They share GPUs, and do not multiply."""

from collections.abc import Iterator

from perf_recipes.checks.findings import Problem, nearest_multiples, setting
from perf_recipes.config import ConfigContainer, expert_tensor_parallel_size
from perf_recipes.config.arithmetic import expert_grid_size, model_parallel_size
from perf_recipes.resolve.shape import EP, PP, TP

_CP = "model.context_parallel_size"
_ETP = "model.expert_tensor_parallel_size"


def problems(cfg: ConfigContainer) -> Iterator[Problem]:
    """Each grid must tile the GPUs, and the sequence must split over the ranks that share it."""
    gpus, model = cfg.target.num_gpus, cfg.model
    dense = {key: cfg.get(key) for key in (TP, PP, _CP)}
    expert = {EP: cfg.get(EP), PP: cfg.get(PP), _ETP: expert_tensor_parallel_size(cfg)}
    grids = {model_parallel_size(cfg): dense}
    grids.setdefault(expert_grid_size(cfg), expert)
    for size, factors in grids.items():
        if gpus % size:
            keys = [key for key, factor in factors.items() if factor > 1]
            product = " x ".join(f"{key}={factors[key]}" for key in keys)
            yield Problem(
                ("target.num_gpus", *keys),
                f"{product} needs a multiple of {size} GPUs, and the job has {gpus}. "
                f"Try -ng {nearest_multiples(gpus, size)}, or sizes whose product divides {gpus}.",
            )

    pieces = {TP: model.tensor_model_parallel_size} if model.sequence_parallel else {}
    unit = pieces.get(TP, 1)
    if model.context_parallel_size > 1:  # Each rank takes one early and one late piece, to even out causal attention.
        pieces[_CP] = model.context_parallel_size
        unit = model.context_parallel_size * (unit if unit % 2 == 0 else 2 * unit)
    if model.seq_length % unit:
        yield Problem(
            ("model.seq_length", *pieces),
            f"model.seq_length={model.seq_length} is not a multiple of {unit}, so it cannot be split for "
            f"{' and '.join(setting(cfg, key) for key in pieces)}. Try {nearest_multiples(model.seq_length, unit)}.",
        )
