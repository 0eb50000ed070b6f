"""All the work of one step: which blocks each pipeline stage runs, and what follows the last microbatch."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain

from perf_recipes.config import ConfigContainer, arithmetic
from perf_recipes.memory.muon import muon_shares
from perf_recipes.model.layers.base import Layer
from perf_recipes.model.parallel import replicas
from perf_recipes.model.spec import Block, ModelSpec, rank_parameters
from perf_recipes.model.work import Work, total
from perf_recipes.plan.hardware import Hardware, Load
from perf_recipes.plan.replicas import sharded_traffic, update_work

HANDOVER = Block(())
"""Passing a microbatch from one stage to the next."""
UNSOUND = {
    *("rank-grid", "batch-size", "experts-per-rank", "per-layer-list", "even-split", "layout", "layout-syntax"),
    *("hybrid-pattern", "hybrid-depth", "hybrid-stages", "hybrid-layout", "weight-shards", "optimizer-instances"),
    *("layout-alone", "unread-layer-list", "hybrid-split"),
}
"""The rules of `check` past which even `--force` leaves no work to count."""
_CHECKPOINT = Work({"launches": 10.0})
"""The host's work around a recomputed module: saving and restoring random states, and a nested backward pass."""


@dataclass(frozen=True, slots=True)
class Workload:
    """Everything about a config that its step time depends on."""

    hardware: Hardware
    blocks: dict[Block, Load]
    stages: list[Counter[Block]]
    """In the order that a microbatch meets them."""
    update: Load
    """Once a step, on the rank with the most parameters."""
    ranks: int
    microbatches: int
    num_gpus: int
    overlapped: frozenset[str]
    """The kinds of communication that run beside computation."""
    load_spread: float
    replicas: list[int]
    """Of the dense layers, and of the experts."""


def workload_of(spec: ModelSpec, hardware: Hardware) -> Workload:
    """For a config that breaks none of the `UNSOUND` rules."""
    cfg, ranks = spec.cfg, spec.cfg.model.pipeline_model_parallel_size
    counted = {stage: Counter((*stage, HANDOVER) if ranks > 1 else stage) for stage in dict.fromkeys(spec.stages)}
    blocks = {block: block_load(spec, hardware, block) for block in dict.fromkeys(chain(*counted.values()))}
    held = (spec.held(chain(*chunks)) for chunks in dict.fromkeys(map(spec.chunks, range(ranks))))
    fullest = max(held, key=lambda one: sum(rank_parameters(cfg, one)))
    update = hardware.load(update_work(cfg, rank_parameters(cfg, fullest), muon_shares(cfg, fullest)), cfg)
    stages, microbatches = [counted[stage] for stage in spec.stages], max(arithmetic.num_microbatches(cfg), 1)
    routing = spec.load_spread(), [replicas(cfg, routed=routed).ranks for routed in (False, True)]
    hidden = overlapped(cfg).union(*(layer.hides() for layer in spec.layers))
    return Workload(hardware, blocks, stages, update, ranks, microbatches, cfg.target.num_gpus, hidden, *routing)


def overlapped(cfg: ConfigContainer) -> frozenset[str]:
    """The kinds of communication that the config hides, with data parallelism's two apart."""
    overlap = cfg.comm_overlap
    switches = {
        "tp": overlap.tp_comm_overlap,
        "cp": cfg.get("model.cp_comm_type") != "a2a",
        "ep": overlap.overlap_moe_expert_parallel_comm,
        "pp": cfg.model.overlap_p2p_comm,
        "reduce": overlap.overlap_grad_reduce,
        "gather": overlap.overlap_param_gather,
    }
    return frozenset(kind for kind, is_on in switches.items() if is_on)


def block_load(spec: ModelSpec, hardware: Hardware, block: Block) -> Load:
    """For one microbatch, forward and backward."""
    cfg, work = spec.cfg, total(map(_layer_work, block.layers))
    if block == HANDOVER:
        work.update({spec.handover(): 2, "handovers": 1})
    if block.recomputed:
        work.add(work.forward())
    if block.offloaded or cfg.model.fine_grained_activation_offloading:
        moved = ("saved", "offloaded") if block.offloaded else ("offloaded",)
        work["offload"] = 2 * sum(size for one in block.layers for life, size, _ in one.allocations if life in moved)
    if cfg.ddp.use_megatron_fsdp or arithmetic.weight_shards(cfg) > 1:
        work.add(sharded_traffic(cfg, rank_parameters(cfg, Counter(block.layers))))
    if cfg.model.cuda_graph_impl == "full_iteration":
        work.update(launches=0.0, expert_launches=0.0, handovers=0.0)
    return hardware.load(work, cfg)


def _layer_work(layer: Layer) -> Work:
    """What a CUDA graph captures takes one launch for each pass."""
    ctx, eager, graphed, is_graphed = layer.ctx, Work(), Work(), layer.ctx.is_graphed(layer.scope)
    for work, recomputed_by, scope in layer.operations():
        if not ctx.recomputed.isdisjoint(recomputed_by):
            work = total([work, work.forward(), _CHECKPOINT])
        (graphed if is_graphed or (scope and ctx.is_graphed(scope)) else eager).add(work)
    if graphed:
        graphed.update(launches=2.0, expert_launches=0.0)
    return eager.add(graphed)
