"""A rehearsal, from a resolved config to its report."""

import os
from collections.abc import Sequence
from typing import Any

from perf_recipes.checks import Findings, check
from perf_recipes.config import GPUS, ConfigContainer, num_microbatches
from perf_recipes.errors import ConfigError
from perf_recipes.rehearsal import sampling, transfers, wheel
from perf_recipes.rehearsal.processes import Job, RehearsalError, gpu_of, run_jobs
from perf_recipes.rehearsal.report import Failure, RankReport, Rehearsal
from perf_recipes.resolve.stages import Subject, resolved
from perf_recipes.runtime.backends.nvidia.requirements import Software, missing

_MAX_AT_ONCE = 4


def rehearse(
    resolution: Subject,
    ranks: Sequence[int] | None = None,
    *,
    te: str = wheel.DEFAULT_VERSION,
    full_step: bool = False,
    processes: int | None = None,
) -> Rehearsal:
    """Run the training loop and the NVIDIA backend at the config's real shapes, without a GPU.

    Args:
        resolution: A config, or anything else that `resolve` takes or returns. It is left alone.
        ranks: By default the first, the last and the heaviest.
        te: The version of Transformer Engine. Its Python layer is downloaded on first use.
        full_step: Run every microbatch, where by default the fewest that tell are run and their counts scaled.
        processes: How many to run at once; by default one for each core, up to four.

    Raises:
        ConfigError: The config does not pass its checks, or the rehearsal itself lacks something. What would fail on
            the cluster is not raised: it is in the result's `errors`.
    """
    resolution = resolved(resolution)
    cfg, te = resolution.config, wheel.release(te)
    # Whether activations fit is a prediction, on which a rehearsal gives a second opinion.
    Findings(
        [error for error in check(resolution, ask_megatron=False).errors if error.rule != "memory"], []
    ).raise_errors()
    capability = GPUS[gpu_of(cfg)].compute_capability
    chosen = _chosen_ranks(cfg, ranks)
    if cfg.target.backend == "portable":
        raise ConfigError(
            "A rehearsal runs the NVIDIA backend. Remove --backend portable and --proxy local, or train that config "
            "with perf-recipes run.",
            ["target.backend"],
        )
    counts = [num_microbatches(cfg)] if full_step else sampling.microbatch_counts(cfg)
    result = Rehearsal(te, num_microbatches(cfg), counts, sampling.steps_to_settle(cfg))
    if problems := missing(cfg, Software.complete(te, capability)):
        result.errors = [Failure(problem.message, keys=problem.keys) for problem in problems]
        return result

    jobs = [
        Job(_to_run(cfg, count, for_slope=count != counts[-1]), rank, _measure) for rank in chosen for count in counts
    ]
    outcomes = iter(run_jobs(jobs, te, processes or min(os.cpu_count() or 1, _MAX_AT_ONCE)))
    by_stage = {}
    for rank in chosen:
        runs = [next(outcomes) for _ in counts]
        if error := next((run for run in runs if isinstance(run, RehearsalError)), None):
            result.errors.append(Failure(error.message, rank, traceback=error.trace))
            continue
        steps, stage = [run.step for run in runs], sampling.stage_of(cfg, rank)
        step = steps[0] if len(steps) == 1 else sampling.extrapolate(steps[0], steps[1], counts, result.microbatches)
        result.ranks.append(RankReport.of(rank, stage, step, runs))
        result.stand_ins = sorted({*result.stand_ins, *runs[-1].stand_ins})
        by_stage[stage] = step.transfers
    result.matched_stages, faults = transfers.compare(cfg, by_stage)
    result.errors += map(Failure, faults)
    return result


def _chosen_ranks(cfg: ConfigContainer, ranks: Sequence[int] | None) -> list[int]:
    for rank in ranks or ():
        if not 0 <= rank < cfg.target.num_gpus:
            last = cfg.target.num_gpus - 1
            raise ConfigError(f"--rank {rank} is not one of this job's ranks, which are 0 to {last}.", ["--rank"])
    return sorted(set(ranks)) if ranks else sampling.telling_ranks(cfg)


def _to_run(cfg: ConfigContainer, microbatches: int, for_slope: bool = False) -> ConfigContainer:
    """Tokens' values play no part, and the data may exist only on the cluster."""
    shorter = sampling.with_microbatches(cfg, microbatches)
    shorter.dataset.update(kind="mock", paths=[], weights=None)
    shorter.logger.timing_log_level = 0  # a rehearsal has no time to measure
    if for_slope:
        shorter.model.cuda_graph_warmup_steps = sampling.least_warmup_steps(cfg)
    return shorter


def _measure(*arguments: Any) -> Any:
    from perf_recipes.rehearsal.measure import measure  # loads torch, so only in the rehearsal's process

    return measure(*arguments)
