"""Everything that is said of one run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from perf_recipes import thresholds as keys
from perf_recipes.logs import Verdict
from perf_recipes.published_runs import Comparison, compare
from perf_recipes.report import diagnosis, judging
from perf_recipes.report.diagnosis import Finding
from perf_recipes.report.expectation import Expectation, expect
from perf_recipes.report.goodput import TimeSpent, time_spent, time_to_first_step
from perf_recipes.report.inputs import Run
from perf_recipes.report.judging import Reason
from perf_recipes.report.profiles.breakdown import Profile
from perf_recipes.report.profiles.of_run import profiles_of
from perf_recipes.report.rates import Rates, rates_of
from perf_recipes.report.regression import Change
from perf_recipes.results.timing import Timing, mean_s, measure, steps_in

_SLOW, _FAR_UNDER = 0.95, 0.85


@dataclass(slots=True)
class RunReport:
    """Read it through `result` and `to_json`."""

    run: Run
    timing: Timing | None
    rates: Rates
    spent: TimeSpent | None
    comparison: Comparison
    expectation: Expectation
    labels: list[Finding]
    findings: list[Finding]
    reasons: list[Reason] = field(default_factory=list)
    is_baseline: bool = False
    change: Change | None = None
    profiles: list[Profile] = field(default_factory=list)

    @property
    def result(self) -> Verdict:
        return judging.verdict_of(self.reasons)

    @property
    def steps(self) -> int:
        """The steps that the input covers, each counted once."""
        count = reached = 0
        for points in self.run.series:
            for point in points:
                count += max(min(point.count, point.step - reached), 0)
                reached = max(reached, point.step)
        return count

    @property
    def step_s(self) -> float | None:
        return self.timing.step_s if self.timing else None

    @property
    def shortfall(self) -> str | None:
        """How its speed is far under the published figure or, with none, under all of the predicted range."""
        if ratio := self.comparison.ratio:
            return f"{1 - ratio:.0%} under the published figure" if ratio < _FAR_UNDER else None
        span, step_s = self.expectation.step_range_s, self.step_s
        if span and step_s and span[1] / step_s < _FAR_UNDER:
            return f"{1 - (self.expectation.step_s or 0) / step_s:.0%} under the predicted figure"
        return None

    def to_json(self) -> dict[str, Any]:
        run, history, timing, spent = self.run, self.run.history, self.timing, self.spent
        error = judging.first_error(history)
        return {
            "name": run.name,
            "result": self.result,
            "reasons": list(map(str, self.reasons)),
            "steps": self.steps,
            "step_s": self.step_s,
            "tflops_per_gpu": self.rates.tflops,
            "goodput": spent.goodput if spent else None,
            "tokens_per_s_per_gpu": self.rates.tokens_per_s,
            "mfu": self.rates.mfu,
            "time_to_first_step_s": time_to_first_step(history, timing),
            "time_s": {"wall": spent.wall, **asdict(spent)} if spent else None,
            "step_time": timing
            and {
                "median_s": timing.median_s,
                "p5_s": timing.percentile(0.05),
                "p95_s": timing.percentile(0.95),
                "mean_with_stalls_s": mean_s(timing.after_warm_up),
                "steps_counted": steps_in(timing.counted),
                "warm_up_steps": steps_in(timing.warm_up),
                "includes_warm_up": not timing.settled,
            },
            "peak_memory": asdict(history.memory) if history.memory else None,
            "hosts": run.hosts,
            "last_step": history.last_step,
            "total_steps": history.total_steps,
            "skipped_steps": history.skipped,
            "loss": run.series[-1][-1].loss if run.series else None,
            "restarts": len(history.attempts) - 1,
            "recipe": run.config.target.recipe if run.config else None,
            "gpu": run.gpu,
            "num_gpus": run.num_gpus,
            "first_error": error.to_json() if error else None,
            "labels": [label._asdict() for label in self.labels],
            "findings": [finding._asdict() for finding in self.findings],
            "comparison": asdict(self.comparison),
            "predicted": asdict(self.expectation),
            "profiles": [profile.to_json() for profile in self.profiles],
            "is_baseline": self.is_baseline,
            "against_baseline": self.change and asdict(self.change) | {"regressed": self.change.regressed},
        }


def report_on(run: Run, thresholds: Mapping[str, str]) -> RunReport:
    history, timing = run.history, measure(run.series_between(run.since) or run.series, run.warm_up_steps)
    rates, spent = rates_of(run, timing), time_spent(history, run.warm_up_steps, alike=not run.since)
    comparison = _compared(run, rates.tokens_per_s)
    findings = list(diagnosis.diagnose(run, timing, rates))
    if comparison.ratio and comparison.ratio < _SLOW:
        findings.insert(0, Finding("slow", f"Throughput is {1 - comparison.ratio:.0%} below the published result."))
    expectation = expect(run, timing.step_s if timing else None)
    report = RunReport(run, timing, rates, spent, comparison, expectation, list(diagnosis.labels(run)), findings)
    for found in profiles_of(run):
        if isinstance(found, Profile):
            report.profiles.append(found)
        else:
            findings.append(found)
    average = mean_s(timing.after_warm_up) if timing else None
    with_stalls = timing.step_s / average if timing and average else 0
    speeds = {keys.TFLOPS: rates.tflops, keys.TOKENS: rates.tokens_per_s, keys.PUBLISHED: comparison.ratio}
    measured = {keys.GOODPUT: spent.goodput if spent else None, keys.STEP_TIME: average}
    measured |= {key: speed and speed * with_stalls for key, speed in speeds.items()}
    report.reasons += judging.workload_reasons(run, report.steps)
    # Megatron-Bridge 0.2 printed impossible figures on that line for sound runs, so they are only left out.
    miscounted = "miscounted" in history.remarks and not run.config
    if rates.impossible and not miscounted:
        report.reasons.append(
            Reason(None, f"{rates.impossible}, so the workload or the GPU type is not the one specified.")
        )
    report.reasons += judging.threshold_reasons(thresholds, measured)
    return report


def _compared(run: Run, tokens_per_s: float | None) -> Comparison:
    if run.config is None:
        return Comparison("the log does not say which recipe it ran. Name it with --recipe")
    if run.contradictions:
        return Comparison("; ".join(run.contradictions.values()))
    return compare(run.config, run.gpu, tokens_per_s, run.container)
