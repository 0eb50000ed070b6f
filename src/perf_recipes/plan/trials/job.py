"""A tuning as one job of a launcher: writing it, and what each of its nodes does."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from perf_recipes.checks import Racks
from perf_recipes.config import ConfigContainer
from perf_recipes.config.racks import nvlink_group
from perf_recipes.errors import ConfigError
from perf_recipes.launch import Launch, Site, durations
from perf_recipes.launch.images import choose_image, image_problems
from perf_recipes.launch.job import Driver, read_request
from perf_recipes.launch.launchers import write_job
from perf_recipes.launch.node_script import STARTED
from perf_recipes.launch.placement import shape_of
from perf_recipes.launch.site import SLURM, racks_of, whole_number
from perf_recipes.plan.trials.loop import steps_of
from perf_recipes.plan.trials.nodes import Node
from perf_recipes.plan.trials.options import Options, Runnable, option_of
from perf_recipes.plan.trials.record import Tuning
from perf_recipes.plan.trials.running import QUIET
from perf_recipes.plan.trials.session import Budget, conduct
from perf_recipes.resolve import Resolution, resolve
from perf_recipes.resolve.stages import Subject, derive_again

FORMAT_VERSION = 1
_MODULE = "perf_recipes.cli.tune_node"
_FEWEST_RUNS = 5
"""The recipe, one candidate, and the repeats that give their noise."""
_SEARCHED = ("model.", "train.", "comm_overlap.")


@dataclass(frozen=True, slots=True)
class Terms:
    """What the nodes are told beside the command line.

    Attributes:
        seconds: For this job.
        block: The neighbouring ranks that the job's placement keeps in one NVLink domain, where that is not all.
        typed: The keys that the user set, which a config that travels resolved no longer shows.
        exported: The names of the site's variables.
        variables: Those that the job exports for the recipe, and that another layout may want otherwise.
    """

    budget: Budget
    seconds: int
    racks: Racks
    image: str | None
    block: int | None
    typed: list[str]
    exported: list[str]
    variables: dict[str, str]

    def suits(self, cfg: ConfigContainer) -> bool:
        """Whether the job's nodes and image can run a config."""
        is_placed = self.block is None or self.block % nvlink_group(cfg) == 0
        return is_placed and (not self.image or all(one.is_warning for one in image_problems(cfg, self.image)))

    @staticmethod
    def parse(text: str) -> "Terms":
        """From the job's first argument."""
        values = json.loads(text)
        if values.pop("version") != FORMAT_VERSION:
            raise ConfigError("Another version of perf-recipes wrote this job. Submit it with the one that it runs.")
        return Terms(**values | {"budget": Budget(**values["budget"]), "racks": Racks(**values["racks"])})


def tuning_job(
    launcher: str,
    words: Subject,
    gpu_hours: float,
    site: Site | None = None,
    *,
    trials: int | None = None,
    trial_seconds: float | None = None,
) -> Launch:
    """Write the job that tunes a recipe by trials in one allocation, for `submit_job`. Bad input raises `ConfigError`.

    Args:
        launcher: "slurm", "workloadrun" or "trainjob".
        words: As for `launch`. Whatever they set is kept. With the `--out` of an earlier tuning, that one goes on.
        gpu_hours: The most that it may use, counting its earlier jobs.
        site: The cluster's settings.
        trials: The most to search with, counting the recipe's own and not the repeats at the end.
        trial_seconds: After which a trial is killed; by default three times as long as it should take.
    """
    site, budget = site or Site(), Budget(gpu_hours, trials, trial_seconds)
    if site.clone:
        raise ConfigError(
            "tune cannot use --clone, whose run_script.py may change each trial's config unseen. Use --package for "
            "your own copy of perf-recipes.",
            ["--clone"],
        )
    container, racks = launcher != SLURM or not site.no_container, racks_of(site)
    request = read_request(words, site, container=container)
    cfg = Options(request.resolution, racks).first
    steps = steps_of(Runnable(cfg, (), ""))
    # The job is shaped, checked and given its mounts as a trial of a layout that can run.
    trial = derive_again(resolve(cfg, environ=site.env), QUIET | {"train.train_iters": steps})
    assert trial is not None
    trial.force = request.resolution.force
    trial.typed |= {key: how for key, how in request.resolution.typed.items() if key.startswith("env_vars.")}
    seconds = _job_seconds(launcher, site, budget, cfg, steps)
    shape = shape_of(cfg, racks)
    segment = whole_number(site.segment, "--segment") if site.segment and launcher == SLURM else 0
    segment = segment or shape.segment or 1
    terms = Terms(
        *(budget, seconds, racks, choose_image(trial.config, site.image)[0] if container else None),
        block=segment * shape.gpus_per_node if shape.links_nodes and shape.leaves_nvlink else None,
        typed=[key for key in request.resolution.typed if key.startswith(_SEARCHED)],
        exported=list(site.env),
        variables={name: str(value) for name, value in trial.config.env_vars.items() if name not in site.env},
    )
    first = json.dumps({"version": FORMAT_VERSION} | asdict(terms))
    return write_job(launcher, Driver(_MODULE, [first], replace(request, resolution=trial), seconds), site)


def _job_seconds(launcher: str, site: Site, budget: Budget, cfg: ConfigContainer, steps: int) -> int:
    """In whole minutes, to which Slurm would round a limit up."""
    gpus = cfg.target.num_gpus
    seconds = int(budget.seconds(gpus) + 1e-6) // 60 * 60
    least = max(_FEWEST_RUNS * steps * option_of(cfg, {}).step_s, 60)
    if seconds < least:
        raise ConfigError(
            f"--gpu-hours {budget.gpu_hours:g} holds {gpus} GPUs for {budget.seconds(gpus) / 60:,.1f} minutes, too few "
            f"for the {_FEWEST_RUNS} runs that measure a gain. Their steps alone need about "
            f"{(least + 60) * gpus / 3600:,.3g} GPU-hours: give that, and more for each run's start-up.",
            ["--gpu-hours"],
        )
    given = durations.seconds(site.time, "--time") if site.time else seconds
    if given > seconds and launcher == SLURM:
        raise ConfigError(
            f"--time {site.time} is longer than the {durations.for_go(seconds)} that --gpu-hours {budget.gpu_hours:g} "
            f"gives {gpus} GPUs. Remove --time, or lower it.",
            ["--time", "--gpu-hours"],
        )
    return min(given, seconds)


def run_node(terms: Terms, resolving: Callable[[dict[str, str]], Resolution], out: Path) -> Tuning | None:
    """One node's part, under torchrun's `PET_*` variables. Only the first has the result.

    `resolving` resolves the job's command line, given the variables that count as exported.
    """
    env = os.environ
    held_s = max(time.time() - float(env[STARTED]), 0)
    began = time.monotonic() - held_s
    # One that differs was set by the site's own shell code. The rest would win over each candidate's own values.
    changed = [name for name, value in terms.variables.items() if env.get(name, value) != value]
    for name in terms.variables.keys() - changed:
        env.pop(name, None)
    place = int(env["PET_NODE_RANK"]), int(env["PET_NNODES"]), env["PET_MASTER_ADDR"], int(env["PET_MASTER_PORT"])
    node = Node(*place, terms.seconds - held_s)
    if node.index:
        node.follow()
        return None
    try:
        resolution = resolving({name: env[name] for name in (*terms.exported, *changed) if name in env})
        if lost := {key: resolution.config.get(key) for key in terms.typed if not resolution.is_typed(key)}:
            resolution = derive_again(resolution, lost) or resolution
        options = Options(resolution, terms.racks, terms.suits)
        return conduct(options, out, terms.budget, node.run, print, began, terms.seconds)
    finally:
        node.dismiss()
