"""The planner against runs that others measured. `benchmarks/evidence/README.md` says where they come from."""

import functools
import math
import statistics

import pytest
import runs
from prediction import set_aside
from support.commands import ROOT

from perf_recipes.checks import check
from perf_recipes.memory import estimate_memory
from perf_recipes.plan.prediction import predict
from perf_recipes.resolve import resolve

RAN = ("fit", "held_out")
MISSED = "the target is not met yet; docs/planning.md has the figure"


def bias(pairs):
    return math.exp(statistics.median(math.log(ours / theirs) for ours, theirs in pairs)) - 1


def mean_error(pairs):
    return statistics.fmean(abs(ours / theirs - 1) for ours, theirs in pairs)


@functools.cache
def step_times(name):
    return [(predict(run.config).step_s, run.step_s) for run in runs.read(name) if run.step_s]


@pytest.mark.parametrize("name", RAN)
def test_step_times_are_unbiased(name):
    assert abs(bias(step_times(name))) < 0.04


@pytest.mark.parametrize("name", ["fit", pytest.param("held_out", marks=pytest.mark.xfail(strict=True, reason=MISSED))])
def test_step_times_are_within_eight_percent(name):
    assert mean_error(step_times(name)) <= 0.08


def test_the_readme_quotes_the_held_out_errors():
    found, readme = set_aside(), " ".join((ROOT / "README.md").read_text().split())
    assert f"step time by {found['time_error']:.1%} and allocated memory by {found['memory_error']:.1%}" in readme


@pytest.mark.parametrize("name", RAN)
def test_allocated_memory(name):
    pairs = [(run.predicted_memory().allocated_gib, gib) for run in runs.read(name) if (gib := run.allocated_gib)]
    assert abs(bias(pairs)) < 0.04
    assert mean_error(pairs) <= 0.04


@pytest.mark.parametrize("name", RAN)
def test_no_run_reserves_or_uses_over_three_percent_more_than_predicted(name):
    excess = {
        (run.id, kind): measured / getattr(run.predicted_memory(), kind) - 1
        for run in runs.read(name)
        for kind in ("reserved_gib", "used_gib")
        if (measured := getattr(run, kind))
    }
    assert excess and {key: share for key, share in excess.items() if share > 0.03} == {}


def test_no_config_that_ran_out_of_memory_fits():
    found = runs.read("out_of_memory")
    assert [run.id for run in found if estimate_memory(run.config).fits] == []
    for run in (run for run in found if run.id.startswith("skill/nano")):
        assert "memory" in {problem.rule for problem in check(resolve(run.args, environ={})).warnings}


@pytest.mark.parametrize("name", RAN)
def test_no_config_that_ran_is_refused_and_most_fit(name):
    verdicts = [estimate_memory(run.config).verdict for run in runs.read(name)]
    assert "does not fit" not in verdicts
    assert verdicts.count("fits") > len(verdicts) / 2
