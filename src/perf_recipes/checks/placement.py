"""Whether the cluster's racks can hold the job, with each tensor and expert group on NVLink."""

import math
from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.arithmetic import EP, TP
from perf_recipes.config.racks import Racks, block_nodes, nodes_of, nvlink_group, room_for
from perf_recipes.findings import Problem, Rule

RACKS = Rule("racks", "policy")

_GPUS = "target.num_gpus"


def problems(cfg: ConfigContainer, racks: Racks) -> Iterator[Problem]:
    """Only a warning where the cluster may have more racks than the fewest that hold the job."""
    nodes, block = nodes_of(cfg)[0], block_nodes(cfg)
    size, total, room = racks.size(cfg), racks.total(cfg), racks.room(cfg, block)
    if room >= nodes or cfg.target.proxy == "local":
        return
    if total < nodes:
        yield RACKS.error(
            (_GPUS,), f"The job needs {nodes} nodes, and --cluster-nodes is {total}. Request fewer GPUs (-ng)."
        )
        return
    key = EP if cfg.model.num_moe_experts and cfg.get(EP) > 1 else TP
    smaller = [value for value in range(min(cfg.get(key) - 1, 1024), 0, -1) if cfg.get(key) % value == 0]
    pairs = {value: (cfg.get(TP), value) if key == EP else (value, cfg.get(EP)) for value in smaller}
    fitting = [value for value in smaller if racks.room(cfg, block_nodes(cfg, pairs[value])) >= nodes][:2]
    message = (
        f"Groups of {nvlink_group(cfg)} ranks need NVLink, so the job's {nodes} nodes come in blocks of {block}, and "
        f"{total} nodes in racks of {size} have room for {room}. "
    )
    fix = f"Try {key}={fitting[0]}" if fitting else "Request fewer GPUs (-ng)"
    if usable := room_for(block, [size]):
        fix += f", or use {math.ceil(nodes / usable)} racks" + " and say so with --cluster-nodes" * (not racks.nodes)
    proposals: list[dict[str, object]] = [{key: value} for value in fitting]
    yield RACKS.problem((key, _GPUS), f"{message}{fix}.", *proposals, is_warning=bool(usable and not racks.nodes))
