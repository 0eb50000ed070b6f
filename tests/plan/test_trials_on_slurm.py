"""A tuning as one job of a real Slurm. Whether the winner keeps its speed is for benchmarks/tuning_on_slurm.py."""

from pathlib import Path

import pytest
from support import slurm_tuning
from support.commands import metrics
from support.testbeds import slurm  # noqa: F401

from perf_recipes import load_config
from perf_recipes.results.folder import NO_EFFECT_ON_SPEED

# ruff: noqa: F811  (fixtures are imported by name)


def for_speed(path):
    return {
        key: value
        for key, value in load_config(path).flat(aliases=False).items()
        if not key.startswith(NO_EFFECT_ON_SPEED)
    }


@pytest.mark.sweep
@pytest.mark.timeout(3000)
def test_one_job_outlives_a_trial_that_dies_and_writes_the_users_run_with_the_winners_layout(slurm, tmp_path):
    kept = tmp_path / "checkpoints"
    status, found, said = slurm_tuning.tune(slurm, tmp_path, "--gpu-hours", 2, "--measure", 3, "--save_dir", kept)
    assert (status, found["result"]) == (0, "PASSED"), said
    own, died, *rest = found["trials"]
    assert (own["overrides"], died["step_s"]) == ([], None)
    assert died["error"].startswith("Node 1: ") and "SIGKILL" in died["error"]
    assert len(rest) >= 3 and all(trial["step_s"] for trial in (own, *rest))
    (job,) = slurm.run("squeue", "-h", "-t", "all", "-o", "%i").stdout.split()
    state = slurm.job(job)
    assert [state[key] for key in ("JobState", "NodeList", "TimeLimit")] == ["COMPLETED", "n[1-2]", "01:00:00"]
    assert not kept.exists() and not list(tmp_path.glob("tuned/**/checkpoints"))

    run, _ = slurm_tuning.run_winner(slurm, tmp_path, found["recipe"])
    trial = [trial for trial in found["trials"] if trial["overrides"] == found["overrides"]][-1]
    assert for_speed(run / "config.yaml") == for_speed(Path(trial["run"], "config.yaml"))
    assert len(metrics(run)) == 30 and any(kept.iterdir())
