"""What `fabric bench` measures: a sweep over all ranks, or a recipe's own groups and messages."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import bucket_size, weight_shards
from perf_recipes.config.optimizers import is_layer_wise, is_sharded
from perf_recipes.errors import ConfigError
from perf_recipes.model.parallel import rank_groups
from perf_recipes.model.precision import gradient_format, plain_format
from perf_recipes.model.spec import ModelSpec, rank_parameters
from perf_recipes.model.work import Collective

BENCHED = ("all_reduce", "all_gather", "reduce_scatter", "alltoall", "sendrecv", "broadcast")


@dataclass(frozen=True, slots=True)
class Traffic:
    """One collective, which all of `groups` run at once. Sizes are nccl-tests': bytes of a rank's larger buffer."""

    collective: str
    groups: list[list[int]]
    sizes: list[int]
    label: str | None = None


def sweep_sizes(smallest: int, largest: int, factor: int = 2) -> list[int]:
    """From one to the other, by multiplying."""
    if not 0 < smallest <= largest or factor < 2:
        raise ConfigError("--min-bytes must be between 1 and --max-bytes, and --factor must be at least 2.")
    return [size for power in range(largest.bit_length()) if (size := smallest * factor**power) <= largest]


def recipe_traffic(cfg: ConfigContainer) -> list[Traffic]:
    """The main messages of a step, sized from the config, on each of its groups that has more than one rank."""
    groups = rank_groups(cfg)
    if (instances := cfg.get("ddp.num_distributed_optimizer_instances")) > 1:  # each shards over a run of the group
        for name in {"dp", "edp"} & set(groups):
            size = max(len(groups[name][0]) // instances, 1)
            groups[name] = [ranks[at : at + size] for ranks in groups[name] for at in range(0, len(ranks), size)]
    return [
        Traffic(collective, groups[name], [int(size)], f"{name.upper()} {what}")
        for name, collective, size, what in _messages(ModelSpec(cfg))
        if size and len(groups[name][0]) > 1
    ]


def _messages(spec: ModelSpec) -> Iterator[tuple[str, str, float, str]]:
    """Each collective of the layers at its group's largest size, and those of the first pipeline rank's parameters."""
    cfg, width, blocks = spec.cfg, plain_format(spec.cfg).bytes, list(chain(*spec.chunks(0)))
    works = (operation.work for layer in spec.layers for operation in layer.operations())
    calls = [*(one for work in works for one in work if isinstance(one, Collective)), spec.handover()]
    for group in ("tp", "cp", "pp", "ep", "etp"):
        own = [one for one in calls if one.group == group]
        for operation, payload in dict.fromkeys((one.operation, one.payload) for one in own):
            size = max(one.size for one in own if one.payload == payload)
            yield group, "alltoall" if operation == "dispatch" else operation, size, payload
    layers = [block for block in blocks if block in spec.decoder]
    dense, experts = (count / max(len(layers), 1) for count in rank_parameters(cfg, spec.held(layers)))
    yield "gtp", "all_gather", dense * width, "weights"
    yield "egtp", "all_gather", experts * width, "weights"
    dense, experts = rank_parameters(cfg, spec.held(blocks))
    dense /= weight_shards(cfg)
    for name, held in (("dp", dense), ("edp", experts)):
        bucket = held // max(len(layers), 1) if cfg.ddp.use_megatron_fsdp else min(held, _bucket(cfg, dense + experts))
        whole = not is_sharded(cfg) or (is_layer_wise(cfg) and cfg.optimizer.layer_wise_param_layout == "compact")
        yield name, "all_reduce" if whole else "reduce_scatter", bucket * gradient_format(cfg).bytes, "gradients"
        if is_sharded(cfg):
            yield name, "all_gather", bucket * width, "weights"


def _bucket(cfg: ConfigContainer, held: float) -> float:
    """Parameters in one bucket, by Megatron-Core's rule."""
    if not cfg.get("ddp.overlap_grad_reduce"):
        return held
    if count := cfg.get("ddp.num_buckets"):
        return held // int(count)
    return bucket_size(cfg)
