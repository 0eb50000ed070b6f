"""A config against the machine that is about to run it, before torch loads."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from perf_recipes.checks import Findings, Problem, check
from perf_recipes.config import ConfigContainer, parameter_count
from perf_recipes.config.optimizers import uses_muon
from perf_recipes.resolve import Resolution, derive
from perf_recipes.resolve.resolution import begin_stage
from perf_recipes.resolve.stages import Subject, as_typed, resolved
from perf_recipes.runtime import machine, run_folder
from perf_recipes.runtime.backends.nvidia.requirements import Software, missing
from perf_recipes.runtime.checkpoints import compatibility, lineage, store
from perf_recipes.runtime.ranks import Ranks

MEGATRON = "0.21.0"
OVERLAY = (
    f"pip install --no-deps --target /tmp/mcore megatron-core=={MEGATRON} && export PYTHONPATH=/tmp/mcore:$PYTHONPATH"
)
"""Puts the right Megatron-Core ahead of a container's own, and leaves the rest of the container as it is."""

_BACKEND = "target.backend"
_STATE_BYTES = 16  # for each parameter, at the least: weight, gradient, FP32 copy and Adam's two moments


def is_supported_megatron(version: str | None) -> bool:
    """Any patch release of `MEGATRON` is."""
    return machine.release(version or "")[:2] == machine.release(MEGATRON)[:2]


def choose_backend(resolution: Resolution | ConfigContainer) -> Resolution:
    """Before `derive`: unless the user chose, take NVIDIA's backend, or on a lone machine with no GPU the portable."""
    resolution = begin_stage(resolution)
    target, ranks = resolution.config.target, Ranks.from_environment()
    if target.backend is None and target.proxy != "local":
        if machine.visible_gpus():
            resolution.adapt(_BACKEND, "nvidia", "this machine has a CUDA GPU")
        elif ranks.world_size > ranks.local_world_size:
            resolution.adapt(_BACKEND, "nvidia", "the job has several nodes")
        else:
            resolution.adapt(_BACKEND, "portable", "this machine has no CUDA GPU, so the run is on its CPU")
    resolution.mark()
    return resolution


def for_this_machine(subject: Subject) -> Resolution:
    """Resolve for a run here. A resolution that names no backend was made for the cluster, and is derived anew."""
    if isinstance(subject, Resolution) and (subject.config.target.backend or not subject._before_deriving):
        return resolved(subject)
    return derive(choose_backend(as_typed(subject)), world_size=Ranks.from_environment().world_size)


def device_kind(cfg: ConfigContainer, ranks: Ranks) -> Literal["cpu", "cuda"]:
    """A local proxy with more ranks than there are GPUs takes the CPU: NCCL allows one rank on a GPU."""
    gpus = machine.visible_gpus()
    if cfg.target.backend == "portable" and (
        gpus == 0 or (cfg.target.proxy == "local" and gpus < ranks.local_world_size)
    ):
        return "cpu"
    return "cuda"


def check_run(resolution: Resolution, ranks: Ranks, folder: Path) -> Findings:
    """Everything that `check` finds, and everything that this machine lacks for the run."""
    findings = check(resolution, running=True, world_size=ranks.world_size)
    errors = [*findings.errors, *_machine_problems(resolution.config, ranks)]
    if ranks.is_first and (fault := run_folder.fault(folder)):
        errors.append(
            Problem(("--out",), f"The run directory {folder} cannot be written: {fault}. Choose another --out.")
        )
    if ranks.is_first and (save := resolution.config.checkpoint.save) and (fault := run_folder.fault(Path(save))):
        errors.append(
            Problem(("checkpoint.save",), f"Checkpoints cannot be saved to {save}: {fault}. Choose another directory.")
        )
    if not errors and ranks.local_rank == 0:
        errors += compatibility.problems(resolution.config, folder)
    warnings = list(findings.warnings)
    if not errors and ranks.local_rank == 0:
        mismatches = lineage.problems(resolution.config, store.root(resolution.config, folder))
        (warnings if resolution.force else errors).extend(mismatches)
    return Findings(errors, warnings)


def _machine_problems(cfg: ConfigContainer, ranks: Ranks) -> Iterator[Problem]:
    if not machine.installed("torch"):
        yield Problem((), "Training needs torch and Megatron-Core. Install this package with its [train] extra.")
    elif not is_supported_megatron(found := machine.version_of("megatron-core")):
        yield Problem(
            (),
            f"Training needs Megatron-Core {MEGATRON} (found {found or 'none'}). To use that version without changing "
            f"the installed one, run: {OVERLAY}",
        )
    if uses_muon(cfg) and not machine.installed("triton"):
        message = (
            "Muon's library, emerging-optimizers, imports triton. Install triton, or add: optimizer.optimizer=adam"
        )
        yield Problem(("optimizer.optimizer",), message)
    if cfg.target.backend != "portable" or uses_muon(cfg):
        where = f"On node {machine.node_name()}: " * (ranks.world_size > ranks.local_world_size)
        yield from (replace(one, message=where + one.message) for one in missing(cfg, Software.here()))
    if ranks.world_size != cfg.target.num_gpus:
        return  # already reported, and what follows would only repeat it
    if device_kind(cfg, ranks) == "cpu":
        needed = parameter_count(cfg) * _STATE_BYTES * ranks.local_world_size / ranks.world_size
        if needed > (present := machine.memory_bytes()):
            yield Problem(
                ("target.proxy",),
                f"This machine has no GPU for the run, and {present / 2**30:.0f} GiB of memory; the model's weights "
                f"and optimizer state alone need {needed / 2**30:,.0f} GiB. Add --proxy local to shrink the model.",
            )
    elif 0 < (gpus := machine.visible_gpus()) < ranks.local_world_size and not ranks.has_own_gpu:
        yield Problem(
            ("target.gpus_per_node",),
            f"{ranks.local_world_size} ranks were started on a machine with {gpus} visible GPU{'s' * (gpus > 1)}. "
            "Start one rank for each GPU.",
        )
