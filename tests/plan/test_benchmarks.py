"""The fit and the benchmarks that judge it."""

import json
import sys

import pytest
from support.commands import ROOT, run

BENCHMARKS = ROOT / "benchmarks"
needs_reference = pytest.mark.skipif(not (ROOT.parent / "shared/reference").is_dir(), reason="needs the measured runs")


def row(width, layers, step_s):
    model = {"hidden_size": width, "ffn_hidden_size": 4 * width, "num_attention_heads": 32, "num_layers": layers}
    placed = {"gpu": "h100", "num_gpus": 8, "precision": "bf16", "layout": {"tp": 2, "pp": 2}}
    batch = {"seq_length": 2048, "micro": 1, "global": 32}
    return {"set": "made", "model": model, "batch": batch, "measured": {"step_s": step_s}, **placed}


def test_a_fold_learns_from_other_models_and_nothing_from_its_own(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from fitting import held_out
    from timed_rows import timed

    def predicted(own_s, shallower_s, other_s):
        rows = timed([row(4096, 32, own_s), row(4096, 16, shallower_s), row(6144, 32, other_s)])[0]
        return held_out(rows[:1], rows)[0]

    assert predicted(1.2, 0.6, 2.4) == pytest.approx(predicted(1.4, 0.7, 2.4), rel=1e-9)
    assert predicted(1.2, 0.6, 2.6) > 1.03 * predicted(1.2, 0.6, 2.4)


@pytest.mark.sweep
@needs_reference
def test_held_out_step_times_are_within_their_targets():
    found = json.loads(run(sys.executable, BENCHMARKS / "prediction.py", "--json").stdout)
    assert all(found[name]["time_error"] <= 0.08 for name in ("simumax", "korthikanti", "bridge"))


@pytest.mark.sweep
@needs_reference
def test_the_constants_are_those_of_the_committed_fit():
    done = run(sys.executable, BENCHMARKS / "fit_constants.py", "--check")
    assert done.returncode == 0, done.stdout + done.stderr
