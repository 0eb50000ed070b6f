"""`--mode pretrain`: what a benchmark recipe needs before it can train a model worth keeping."""

from perf_recipes.config import ConfigContainer
from perf_recipes.data.splits import shares
from perf_recipes.resolve.resolution import Resolution

_TRUE_VOCABULARY = {("nvidia/Nemotron-H-56B-Base-8K", 32000): 131072, ("openai/gpt-oss-20b", 128256): 201088}
"""By model and benchmark vocabulary."""
_CAPACITY = "model.moe_expert_capacity_factor"
_LONGEST_WARMUP = 2000
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 100, 1000


def becomes_pretraining(resolution: Resolution) -> bool:
    """A config that is for pretraining already has made these choices, and keeps them."""
    return resolution.config.target.mode == "pretrain" and resolution.changed("target.mode")


def leave_benchmark(resolution: Resolution) -> None:
    """Change every inherited value that suits only a benchmark. The schedule and saving follow later."""
    cfg = resolution.config
    if vocab_size := _TRUE_VOCABULARY.get((cfg.model.hf_model_id or "", cfg.model.vocab_size)):
        resolution.adapt("model.vocab_size", vocab_size, "pretraining uses the released model's vocabulary")
    _route_for_real(resolution)
    # Under a full-iteration graph, `settle_conflicts` takes this back: the loop then tests the loss after each replay.
    resolution.adapt("rerun_state_machine.check_for_nan_in_loss", True, "pretraining stops on a NaN or infinite loss")
    holds_out = cfg.dataset.kind == "mock" or (shares(cfg.dataset.split) or (0, 0))[1] > 0
    if cfg.train.eval_interval is None and cfg.train.eval_iters and holds_out:
        resolution.adapt("train.eval_interval", interval(cfg), "the default for pretraining")


def interval(cfg: ConfigContainer) -> int:
    """Steps between evaluations, and between saves: a tenth of the run, within bounds."""
    steps = cfg.train.train_iters
    return min(max(steps // 10, _SHORTEST_INTERVAL), _LONGEST_INTERVAL, steps)


def _route_for_real(resolution: Resolution) -> None:
    cfg, why = resolution.config, "pretraining uses the learned routing, and drops no tokens"
    resolution.adapt("model.moe_router_force_load_balancing", False, why)
    resolution.adapt("model.moe_router_force_biased", None, why)
    if resolution.adapt(_CAPACITY, None, why):
        resolution.notes.append(f"Without {_CAPACITY}, an unbalanced router can make a rank run out of memory.")
    if cfg.get(_CAPACITY) is None:
        resolution.adapt("model.moe_pad_expert_input_to_capacity", False, why)


def fit_warmup(resolution: Resolution) -> None:
    """A hundredth of the schedule, within bounds. A warm-up from a real run stays if it is at most a fifth."""
    scheduler, original = resolution.config.scheduler, resolution.original
    length, why = scheduler.lr_decay_iters, "warm-up is scaled to the length of the run"
    tuned = original.scheduler.lr_decay_iters != original.train.train_iters
    if not tuned or scheduler.lr_warmup_iters > length // 5:
        warmup = max(length // 100, 10 if tuned else scheduler.lr_warmup_iters)
        resolution.adapt("scheduler.lr_warmup_iters", min(warmup, _LONGEST_WARMUP, length // 5), why)
