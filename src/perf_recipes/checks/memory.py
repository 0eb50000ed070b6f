"""Whether the fullest GPU has room, by the memory model."""

from collections.abc import Iterator

from perf_recipes import catalog
from perf_recipes.checks.making_room import GPU_COUNT, MICRO_BATCH, ways_to_fit
from perf_recipes.config.arithmetic import CP, EP, PP, TP, VP
from perf_recipes.config.published import published_results
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.memory.estimate import MemoryEstimate, estimate_memory, memory_of
from perf_recipes.model.spec import ModelSpec
from perf_recipes.resolve import Resolution
from perf_recipes.tuning import precision_of

MEMORY = Rule("memory", "policy")
STATIC_MEMORY = Rule("static-memory", "policy")
NAMES = (MEMORY.name, STATIC_MEMORY.name)

_FSDP, _SECTIONS = "ddp.use_megatron_fsdp", ("model.", "ddp.", "optimizer.", "mixed_precision.")
_ROUTING = ("model.moe_router_force_load_balancing", "model.moe_expert_capacity_factor")
_PUBLISHED = {
    "num_gpus": GPU_COUNT,
    "seq_length": "model.seq_length",
    "micro_batch_size": MICRO_BATCH,
    "tp": TP,
    "pp": PP,
    "vp": VP,
    "cp": CP,
    "ep": EP,
}


def problems(resolution: Resolution, spec: ModelSpec) -> Iterator[Problem]:
    """For a config whose grids and pipeline are sound. A wrong refusal costs as much as a miss, so doubt warns."""
    cfg = resolution.config
    estimate = memory_of(spec)
    if estimate.capacity_gib is None or estimate.fits:
        return
    capacity, rank = estimate.capacity_gib, max(estimate.ranks, key=lambda rank: rank.allocated_gib)
    state = rank.weights_gib + rank.gradients_gib + rank.optimizer_gib
    keys = (TP, PP, *([EP] if cfg.model.num_moe_experts else []), MICRO_BATCH, GPU_COUNT)
    where = f"pipeline rank {rank.rank}" if len(estimate.ranks) > 1 else "each GPU"
    facts = (
        f"Memory is predicted at {rank.allocated_gib:,.0f} GiB on {where} ({state:,.0f} of weights, gradients and "
        f"optimizer state, {rank.activations_gib:,.0f} of activations), or {estimate.peak_used_gib:,.0f} with the "
        f"allocator's reserve and the libraries' buffers, and {cfg.target.gpu} has {capacity:.0f} "
        f"({', '.join(setting(cfg, key) for key in keys)})."
    )
    is_clear = estimate.verdict == "does not fit"
    if cfg.target.backend == "portable":  # Its activations have been compared with nothing.
        is_clear = state > capacity
    precedent = _precedent(resolution, estimate)
    although = f", although {precedent}" if precedent else ""
    if rank.allocated_gib + rank.overhead_gib <= capacity:
        most = f" With {estimate.doubt}, it may need {estimate.needed_gib:,.0f}." if estimate.doubt else ""
        verdict = f"That is too close to call{although}.{most}"
    elif precedent or not is_clear:
        is_clear, verdict = False, f"The run will probably run out of memory{although}."
    else:
        verdict = "That does not fit."
    found = ways_to_fit(cfg, all_of_them=rank.allocated_gib > capacity)
    advice = "Store fewer activations, or use more parallelism." if found else "Shrink the model or the sequence."
    # The message names no change itself: the first proposal that passes every check is added to it.
    message, proposals = f"{facts} {verdict} {advice}", ({}, *found)
    if not is_clear:
        yield MEMORY.warning(keys, message, *proposals)
    elif state > capacity:
        yield STATIC_MEMORY.error(keys, message, *proposals)
    else:
        yield MEMORY.error(keys, message, *proposals)


def _precedent(resolution: Resolution, estimate: MemoryEstimate) -> str | None:
    """A prediction alone does not overrule NVIDIA's recipe, or a layout that it has published a result for."""
    cfg = resolution.config
    name = next((recipe for recipe in catalog.list_recipes() if recipe.name == cfg.target.recipe), None)
    if name is None or name.gpu != cfg.target.gpu:
        return None
    recipe = catalog.load_recipe(name.name)
    for key in _ROUTING:  # Pretraining changes these, and is still the recipe.
        recipe.set(key, cfg.get(key))
    if estimate.peak_allocated_gib <= estimate_memory(recipe).peak_allocated_gib * 1.001:
        return "NVIDIA's own recipe needs as much"
    others = [key for key in resolution.typed if key.startswith(_SECTIONS) and key not in (*_PUBLISHED.values(), _FSDP)]
    for row in () if others or resolution.saved else published_results():
        same_run = (row.model, row.gpu, row.precision) == (name.model, name.gpu, precision_of(cfg))
        if same_run and all(getattr(row, column) == cfg.get(key) for column, key in _PUBLISHED.items()):
            return f"NVIDIA published a result at this layout, with the recipe of container {row.container}"
    return None
