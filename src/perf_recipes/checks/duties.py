"""What a run does besides training: saving, evaluating, logging and profiling."""

import os
from collections.abc import Iterator

from perf_recipes.config import ConfigContainer
from perf_recipes.config.values import show
from perf_recipes.data.splits import shares
from perf_recipes.findings import Problem, Rule, setting
from perf_recipes.resolve import Resolution
from perf_recipes.resolve.saving import checkpoint_keys, unsavable

FSDP_CHECKPOINTS = Rule("fsdp-checkpoints", "policy", forceable=False)
PRETRAIN_UNSAVED = Rule("pretrain-unsaved", "policy")
RUN_PATHS = Rule("run-paths", "policy")
EVALUATION = Rule("evaluation", "policy")
PROFILING = Rule("profiling", "policy")

_START, _END, _RANKS = (f"profiling.profile_{name}" for name in ("step_start", "step_end", "ranks"))
_PROFILERS = ("profiling.use_pytorch_profiler", "profiling.use_nsys_profiler")
_MEMORY = "profiling.record_memory_history"


def problems(resolution: Resolution, running: bool) -> Iterator[Problem]:
    """A path that is missing here may exist on the cluster, so it stops only a run."""
    cfg = resolution.config
    yield from _checkpoints(cfg, running)
    yield from _evaluation(cfg)
    if any(map(cfg.get, (*_PROFILERS, _MEMORY))):
        yield from _profiling(cfg)


def _checkpoints(cfg: ConfigContainer, running: bool) -> Iterator[Problem]:
    checkpoint, cause = cfg.checkpoint, "Add --save_interval N."
    if obstacle := unsavable(cfg):
        name, key, value = obstacle
        cause = f"{name} cannot save or load checkpoints. Set {key}={show(value)}."
    if obstacle and (keys := checkpoint_keys(cfg)):
        message = f"This run needs checkpoints ({', '.join(setting(cfg, one) for one in keys)}), but {cause}"
        yield FSDP_CHECKPOINTS.error((key, *keys), message, {key: value})
    elif cfg.target.mode == "pretrain" and checkpoint.save_interval is None:
        message = f"NOTHING IS SAVED: what this run learns is lost when it ends. {cause}"
        yield PRETRAIN_UNSAVED.warning(("checkpoint.save_interval", "target.mode"), message)

    load, weights = checkpoint.load, checkpoint.pretrained_checkpoint
    faults = {}
    # A job script often names one folder for both, which the first run has yet to make.
    if load and os.path.normpath(load) != os.path.normpath(checkpoint.save or "") and not _is_folder(load):
        faults["checkpoint.load"] = "is not a directory on this machine"
    if weights and (weights.startswith((".", "/", "~")) or weights.count("/") > 1) and not _is_folder(weights):
        faults["checkpoint.pretrained_checkpoint"] = (
            "is neither a directory on this machine nor a Hugging Face model id"
        )
    for key in ("checkpoint.save", "logger.tensorboard_dir", "logger.wandb_save_dir"):
        if cfg.get(key) and os.access(cfg.get(key), os.F_OK) and not _is_folder(cfg.get(key)):
            faults[key] = "is a file, not a directory"
    for key, fault in faults.items():
        yield RUN_PATHS.problem((key,), f"{setting(cfg, key)} {fault}. Check the path.", is_warning=not running)


def _is_folder(path: str) -> bool:
    return os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112  (pathlib raises on a path that is forbidden)


def _evaluation(cfg: ConfigContainer) -> Iterator[Problem]:
    interval, iters, split = "train.eval_interval", "train.eval_iters", "dataset.split"
    if cfg.train.eval_interval is None:
        return
    if cfg.train.eval_iters == 0:
        message = f"{setting(cfg, interval)} asks for evaluation, and {iters}=0 for none. Keep one."
        yield EVALUATION.error((interval, iters), message, {iters: 10})
    elif cfg.dataset.kind != "mock" and (shares(cfg.dataset.split) or (1, 1))[1] == 0:
        message = f"{setting(cfg, interval)} needs validation data, and {setting(cfg, split)} leaves none."
        yield EVALUATION.error((interval, split), f"{message} Try {split}=99,1.", {split: "99,1"})


def _profiling(cfg: ConfigContainer) -> Iterator[Problem]:
    profiling, steps = cfg.profiling, cfg.train.train_iters
    if all(map(cfg.get, _PROFILERS)):
        message = "PyTorch's profiler and Nsight Systems cannot trace one process together. Keep one."
        yield PROFILING.error(_PROFILERS, message, {_PROFILERS[0]: False})
    if not profiling.profile_step_start < profiling.profile_step_end <= steps:
        yield PROFILING.error(
            (_START, _END, "train.train_iters"),
            f"{setting(cfg, _START)} must be less than {setting(cfg, _END)}, and that at most the run's {steps} steps. "
            "Move them, or lengthen the run.",
            {_START: steps - 1, _END: steps},
        )
    if not profiling.profile_ranks or max(profiling.profile_ranks) >= cfg.target.num_gpus:
        message = f"{setting(cfg, _RANKS)} must name ranks from 0 to {cfg.target.num_gpus - 1}. Try [0]."
        yield PROFILING.error((_RANKS, "target.num_gpus"), message, {_RANKS: [0]})
