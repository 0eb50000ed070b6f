"""Everything that is said of one run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from perf_recipes.logs import Verdict
from perf_recipes.report import diagnosis, judging
from perf_recipes.report.comparison import Comparison, compare
from perf_recipes.report.diagnosis import Finding
from perf_recipes.report.expectation import Expectation, expect
from perf_recipes.report.goodput import TimeSpent, time_spent, time_to_first_step
from perf_recipes.report.inputs import Run
from perf_recipes.report.judging import Reason
from perf_recipes.report.rates import Rates, rates_of
from perf_recipes.report.regression import Change
from perf_recipes.report.timing import Timing, mean_s, measure, steps_in

_SLOW = 0.95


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
        return mean_s(self.timing.counted) if self.timing else None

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
            "first_error": asdict(error) if error else None,
            "labels": [label._asdict() for label in self.labels],
            "findings": [finding._asdict() for finding in self.findings],
            "comparison": asdict(self.comparison),
            "predicted": asdict(self.expectation),
            "is_baseline": self.is_baseline,
            "against_baseline": self.change and asdict(self.change) | {"regressed": self.change.regressed},
        }


def report_on(run: Run, thresholds: Mapping[str, str]) -> RunReport:
    history, timing = run.history, measure(run.series, run.warm_up_steps)
    rates, spent = rates_of(run, timing), time_spent(history, run.warm_up_steps)
    comparison = compare(run, rates.tokens_per_s)
    findings = list(diagnosis.diagnose(run, timing, rates))
    if comparison.ratio and comparison.ratio < _SLOW:
        findings.insert(0, Finding("slow", f"It is {1 - comparison.ratio:.0%} below the published result."))
    last = history.attempts[-1]
    if last.failure and not last.stopped and not judging.final_failure(history):
        findings.append(Finding("error", f"After the last step, the launcher reported: {last.failure}"))
    expectation = expect(run, mean_s(timing.counted) if timing else None)
    report = RunReport(run, timing, rates, spent, comparison, expectation, list(diagnosis.labels(run)), findings)
    average = mean_s(timing.after_warm_up) if timing else None
    measured = {
        "goodputRatio": spent.goodput if spent else None,
        "avgStepTimeSec": average,
        "avgTFLOPsPerGPU": rates.tflops * (report.step_s or 0) / average if rates.tflops and average else None,
    }
    report.reasons += judging.workload_reasons(history, report.steps)
    report.reasons += judging.threshold_reasons(thresholds, measured)
    return report
