"""The report on one or more runs, and on the fabric beside them."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perf_recipes import thresholds as grammar
from perf_recipes.credentials import masked
from perf_recipes.errors import ConfigError
from perf_recipes.fabric import FabricReport
from perf_recipes.fabric.checking import held_to_threshold, title
from perf_recipes.fabric.references import gpu_named
from perf_recipes.logs import Verdict
from perf_recipes.logs.lines import Source
from perf_recipes.report import judging
from perf_recipes.report.inputs import Job, Run, load_run, load_runs
from perf_recipes.report.judging import Reason
from perf_recipes.report.regression import change_from
from perf_recipes.report.run_report import RunReport, report_on
from perf_recipes.thresholds import FABRIC_KEYS

FORMAT_VERSION = 1
_HEADLINE = ("steps", "step_s", "tflops_per_gpu", "goodput", "tokens_per_s_per_gpu", "mfu", "time_to_first_step_s")


@dataclass(frozen=True, slots=True)
class Report:
    """`reasons` say why it did not pass. A baseline is the first of `runs`, and is not judged."""

    result: Verdict
    reasons: list[str]
    runs: list[RunReport]
    differences: dict[str, list[Any]]
    """Each run's value of each setting that differs among those that state it."""
    thresholds: dict[str, str]
    fabric: FabricReport | None
    ignored: Sequence[str] = ()

    @property
    def speed_warning(self) -> str | None:
        """Why a pass says nothing good of speed: it is far under what is known, or it was held to nothing."""
        if slow := next((run for run in self.runs if run.shortfall and not run.is_baseline), None):
            return f"speed is {slow.shortfall}"
        judged = self.runs[0].is_baseline or any(key in self.thresholds for key in grammar.SPEED_KEYS)
        return None if judged else "speed was not judged"

    def to_json(self) -> dict[str, Any]:
        """What `report --json` prints. The figures at the top are those of the judged run, if there is only one."""
        runs = [run.to_json() for run in self.runs]
        judged = [run for run in runs if not run["is_baseline"]]
        return {
            "version": FORMAT_VERSION,
            "result": self.result,
            "reasons": self.reasons,
            **{key: judged[0][key] if len(judged) == 1 else None for key in _HEADLINE},
            "speed_warning": self.speed_warning,
            "thresholds": self.thresholds,
            "ignored": list(self.ignored),
            "runs": runs,
            "differences": self.differences,
            "fabric": self.fabric.to_json() if self.fabric else None,
        }


def report(
    sources: Source | Iterable[Source],
    *,
    job: Job | None = None,
    thresholds: Mapping[str, str] | None = None,
    baseline: Source | None = None,
    tolerance: float = 0.02,
    fabric: FabricReport | None = None,
    one_job: bool = False,
    ignore: Sequence[str] = (),
) -> Report:
    """Read and judge training runs.

    Args:
        sources: Run folders, logs, folders of one job's logs, or `-` for standard input. Each is one run, unless they
            can only be the logs of one job's pods.
        job: What is known of the job behind the plain logs among them.
        thresholds: As in a WorkloadRun, such as `{"avgStepTimeSec": "value <= 5"}`.
        baseline: A run that the others must not be slower than.
        tolerance: The fraction by which they may be, on top of the noise.
        fabric: The result of `perf_recipes.fabric.check_logs`, to join the verdict and the page.
        one_job: Take all the sources for the logs of one job.
        ignore: Lines that hold one of these texts are no errors.

    Raises:
        ConfigError: An input cannot be read or is no training log, or an argument is wrong.
    """
    named = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    thresholds, job = dict(thresholds or {}), job or Job()
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    for problem in grammar.problems(thresholds):
        raise ConfigError(problem, ["--threshold"])
    if not all(map(str.strip, ignore)):
        raise ConfigError("--ignore cannot be empty. Pass part of the text of the harmless line.", ["--ignore"])
    if not named:
        raise ConfigError("There is nothing to report on. Name a run directory or a log, or - for a pipe.")
    if [*named, baseline].count("-") > 1:
        raise ConfigError("Standard input can be read only once. Name files for the other runs.")
    if not 0 <= tolerance < math.inf:
        raise ConfigError("--tolerance must be 0 or more.", ["--tolerance"])
    runs = [report_on(run, thresholds) for run in load_runs(named, job, ignore, one_job=one_job)]
    base = None if baseline is None else report_on(load_run([baseline], job, ignore), {})
    if base:
        base.is_baseline = True
        for run in runs:
            _hold_to(base, run, tolerance)
    reasons = [
        str(Reason(reason.code, f"{run.run.name}: {reason.text}") if len(runs) > 1 else reason)
        for run in runs
        for reason in run.reasons
    ]
    if fabric and any(key in thresholds and not grammar.holds(thresholds[key], 0) for key in FABRIC_KEYS):
        fabric = held_to_threshold(fabric)
    bandwidth = [*_bandwidth_reasons(fabric, thresholds), *_other_hardware(fabric, runs)]
    results = [*(run.result for run in runs), judging.verdict_of(bandwidth), *([fabric.result] if fabric else [])]
    reasons += [*map(str, bandwidth), *(f"Fabric: {reason}" for reason in (fabric.reasons if fabric else ()))]
    runs = [base, *runs] if base else runs
    differences = masked(_differences([run.run for run in runs]))
    return Report(Verdict.worst(results), reasons, runs, differences, thresholds, fabric, ignore)


def _hold_to(base: RunReport, run: RunReport, tolerance: float) -> None:
    run.change = change = change_from((base.run, base.timing), (run.run, run.timing), tolerance)
    if change.why_not:
        run.reasons.append(Reason(None, f"The run cannot be compared with the baseline: {change.why_not}."))
    elif change.regressed:
        allowed = f"the tolerance of {tolerance:.1%} plus the noise of {change.noise:.1%}"
        text = f"The run takes {change.slowdown:.1%} longer than the baseline, which exceeds {allowed}."
        run.reasons.append(Reason(judging.THRESHOLD, text))


def _bandwidth_reasons(fabric: FabricReport | None, thresholds: Mapping[str, str]) -> Iterator[Reason]:
    """Each run's best size counts, as in the Cluster Readiness Engine."""
    if fabric is None:
        yield from judging.threshold_reasons(thresholds, dict.fromkeys(FABRIC_KEYS))
        return
    for one in fabric.runs:
        halves = [row.halves[0] for row in one.run.rows]
        columns = [half.busbw for half in halves], [half.algbw for half in halves]
        best = [max(filter(math.isfinite, column), default=None) for column in columns]
        for reason in judging.threshold_reasons(thresholds, dict(zip(FABRIC_KEYS, best, strict=True))):
            yield Reason(reason.code, f"{title(one.run)}: {reason.text}")


def _other_hardware(fabric: FabricReport | None, runs: Sequence[RunReport]) -> Iterator[Reason]:
    tested = {gpu_named(name) or name for one in fabric.runs for name in one.run.products} if fabric else set()
    for report in runs:
        run = report.run
        trained = run.gpu or ("CPUs" if " on CPU" in run.history.remarks.get("portable", "") else None)
        if trained and (others := sorted(tested - {trained})):
            yield Reason(None, f"The fabric was tested on {' and '.join(others)}, but {run.name} ran on {trained}.")


def _differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """A run with a config says that a key is unset by lacking it. A plain log says nothing."""
    stated = [_settings(run) for run in runs]
    found = {}
    for key in dict.fromkeys(key for settings in stated for key in settings):
        knowing = [s for s, run in zip(stated, runs, strict=True) if key in s or (run.is_folder and "." in key)]
        if len({repr(settings.get(key)) for settings in knowing}) > 1:
            found[key] = [settings.get(key) for settings in stated]
    return found


def _settings(run: Run) -> dict[str, Any]:
    if not (run.config and run.is_folder):
        return dict(run.history.settings)
    found = run.config.flat(aliases=False) | run.environment
    return {key: value for key, value in found.items() if key != "env_vars.SLURM_JOB_ID"}
